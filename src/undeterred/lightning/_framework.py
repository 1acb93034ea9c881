"""Lightning itself, which is published twice over with separate classes."""

import importlib
import importlib.util
import sys
import traceback
from typing import TYPE_CHECKING

from undeterred.system.extras import require

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINER_MODULES = {f"{package}.trainer.trainer" for package in _PACKAGES}


def _packages_in_use() -> list[str]:
    """Importing the other one as well would take Lightning's messages over to its log."""
    if imported := [package for package in _PACKAGES if sys.modules.get(package)]:
        return imported
    if importlib.util.find_spec("pytorch_lightning") and not importlib.util.find_spec("lightning"):
        return ["pytorch_lightning"]
    require("lightning", "undeterred.lightning")
    return ["lightning.pytorch"]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as BaseCallback
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import Logger as BaseLogger
    from lightning.pytorch.utilities import rank_zero_only
else:
    # A Trainer asks only for the methods of a logger or a callback, so either base serves both.
    _packages = [importlib.import_module(name) for name in _packages_in_use()]

    class BaseLogger(*(package.loggers.Logger for package in _packages)):
        pass

    class BaseCallback(*(package.Callback for package in _packages)):
        pass

    from lightning_utilities.core.rank_zero import rank_zero_only

__all__ = [
    "BaseCallback",
    "BaseLogger",
    "TrialStopped",
    "calling_trainer",
    "rank_zero_only",
]


class TrialStopped(SystemExit):
    """Leaves `fit` once a paused or stopped trial has saved. Lightning takes it for a failure."""


def calling_trainer() -> "Trainer | None":
    """The Trainer that is at work in this thread. Lightning never tells a logger of it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):  # noqa: SLF001
        if frame.f_globals.get("__name__") in _TRAINER_MODULES and "self" in frame.f_locals:
            return frame.f_locals["self"]  # type: ignore[no-any-return]
    return None
