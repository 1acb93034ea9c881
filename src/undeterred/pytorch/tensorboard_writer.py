"""A TensorBoard writer that finds its trial's folder without being given a context."""

import atexit
import os
from typing import Any

from undeterred.journal.spec import managed_spec
from undeterred.pytorch._context import require_tensorboard

__all__ = ["TorchWriter"]


class TorchWriter:
    """Holds a `SummaryWriter` as `writer`.

    Args:
        log_dir: Where to write. By default a managed trial's folder, or else `runs/`.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        require_tensorboard()
        from torch.utils.tensorboard import SummaryWriter

        if log_dir is None and (spec := managed_spec()):
            log_dir = spec.trial_folder / "tensorboard"
        self.writer: Any = SummaryWriter(log_dir and os.fspath(log_dir))
        # Events wait in a daemon thread's queue, and no trial closes this writer itself.
        atexit.register(self.reset)

    def add_scalar(self, name: str, value: Any, step: int) -> None:
        """Add a `value` to the chart `name`, at `step`."""
        self.writer.add_scalar(name, value, step)

    def reset(self) -> None:
        """Finish the current file. The next write starts another."""
        self.writer.close()
