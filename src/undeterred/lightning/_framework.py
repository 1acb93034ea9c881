"""Lightning itself, which is published twice over with separate classes."""

import importlib
import importlib.util
import sys
import traceback
from typing import TYPE_CHECKING

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_TRAINER_MODULES = {f"{package}.trainer.trainer" for package in _PACKAGES}


def _packages_in_use() -> list[str]:
    """Importing the other one as well would take Lightning's messages over to its log."""
    if imported := [package for package in _PACKAGES if sys.modules.get(package)]:
        return imported
    for package in _PACKAGES:
        if importlib.util.find_spec(package.partition(".")[0]):
            return [package]
    raise ModuleNotFoundError(
        'undeterred.lightning needs Lightning: in your clone, pip install ".[lightning]"',
        name="lightning",
    )


if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import Logger as BaseLogger
    from lightning.pytorch.utilities import rank_zero_only
else:
    # A Trainer asks only for a logger's methods, so either base serves both.
    _bases = [importlib.import_module(f"{name}.loggers").Logger for name in _packages_in_use()]

    class BaseLogger(*_bases):
        pass

    from lightning_utilities.core.rank_zero import rank_zero_only

__all__ = ["BaseLogger", "calling_trainer", "rank_zero_only"]


def calling_trainer() -> "Trainer | None":
    """The Trainer that is at work in this thread. Lightning never tells a logger of it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in _TRAINER_MODULES and "self" in frame.f_locals:
            return frame.f_locals["self"]  # type: ignore[no-any-return]
    return None
