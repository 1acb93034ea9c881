"""Keep a run's artifacts pointing at Lightning's best and last checkpoints.

Each has a fixed name, so a newer one takes the place of the file that Lightning is about to remove.
"""

from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

from undeterred.tracking import Run, artifacts

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint


def register(run: Run, trainer: "Trainer", callback: "ModelCheckpoint", *, copy: bool) -> None:
    """Record the file that `callback` has just saved."""
    path = callback._last_checkpoint_saved
    score = trainer.callback_metrics.get(callback.monitor) if callback.monitor else None
    metadata = {
        "file": PurePath(path).name,
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "monitor": callback.monitor,
        "score": None if score is None else float(score),
    }
    for name in _names(callback, path):
        with run._guarding():
            if copy:
                run.log_artifact(name, path, metadata)
            elif run._link is not None:
                artifacts.refer(run._link, name, path, metadata)


def _names(callback: "ModelCheckpoint", path: str) -> Iterator[str]:
    if callback.monitor and path == callback.best_model_path:
        yield f"checkpoint-best-{callback.monitor}"
    # With `save_last` the same weights are saved again straight after, and one copy is enough.
    if callback.save_last is not True or path == callback.last_model_path:
        yield "checkpoint-last"
