"""Keep a run's artifacts pointing at Lightning's best and last checkpoints.

Each has a fixed name, so a newer one takes the place of the file that Lightning is about to remove.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.tracking import Run, artifacts
from undeterred.tracking.run import recorder_of
from undeterred.tracking.tasks.messages import warn_once

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint


def register(run: Run, trainer: "Trainer", callback: "ModelCheckpoint", *, copy: bool) -> None:
    """Record the file that `callback` has just saved."""
    path = callback._last_checkpoint_saved  # noqa: SLF001
    score = trainer.callback_metrics.get(callback.monitor) if callback.monitor else None
    metadata = {
        "file": Path(path).name,
        "step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "monitor": callback.monitor,
        "score": None if score is None else float(score),
    }
    recorder = recorder_of(run)
    for name in _names(callback, path):
        is_copied = copy and _copied(run, name, path, metadata)
        if not is_copied and recorder.link:
            with recorder.guarding():
                artifacts.refer(recorder.link, name, path, metadata)


def _copied(run: Run, name: str, path: str, metadata: Mapping[str, Any]) -> bool:
    """Store a checkpoint as an artifact, unless a plug-in writes it elsewhere, or later."""
    if artifacts.is_url(path) or not Path(path).exists():
        warn_once("Checkpoints that are not local files once saved are referred to, not copied.")
        return False
    run.log_artifact(name, path, metadata)
    return True


def _names(callback: "ModelCheckpoint", path: str) -> Iterator[str]:
    if callback.monitor and path == callback.best_model_path:
        yield f"checkpoint-best-{callback.monitor}"
    # With `save_last` the same weights are saved again straight after, and one copy is enough.
    if callback.save_last is not True or path == callback.last_model_path:
        yield "checkpoint-last"
