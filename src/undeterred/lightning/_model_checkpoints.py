"""Keep a `ModelCheckpoint`'s best model across a restart.

Its folder may be another one by then: Lightning's default counts versions, and a trial may move to
another machine. Lightning would forget the best score, and take the next model for the best.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.errors import CheckpointNotFound

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


class BestModels:
    """Knows which of the trial's checkpoints has the same weights as each callback's best."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._callbacks: list[Any] = [
            each for each in trainer.checkpoint_callbacks if hasattr(each, "best_k_models")
        ]
        # By callback, the best file and its score, and the checkpoint's UUID if there is one.
        self._best: dict[str, tuple[str, str | None]] = {}

    def capture(self) -> dict[str, str | None]:
        """By callback, the checkpoint that holds its best. None is the one about to be saved."""
        for callback in self._callbacks:
            key = callback.state_key
            if key in self._best and self._best[key][0] == _best_of(callback):
                continue
            self._best.pop(key, None)
            is_of_this_step = callback._last_global_step_saved == self._trainer.global_step  # noqa: SLF001
            if callback.best_model_path and is_of_this_step:
                self._best[key] = _best_of(callback), None
        return {key: uuid for key, (_, uuid) in self._best.items()}

    def note_saved(self, uuid: str) -> None:
        self._best = {key: (best, held or uuid) for key, (best, held) in self._best.items()}

    def move(self, states: Mapping[str, Any]) -> None:
        """Before callbacks load these states, bring their files to the folders that they use."""
        for callback in self._callbacks:
            state = states.get(callback.state_key)
            if not state or state["dirpath"] == callback.dirpath or "://" in str(callback.dirpath):
                continue

            def moved(path: str, then: str = state["dirpath"], now: str = callback.dirpath) -> str:
                new = now + path.removeprefix(then) if path.startswith(then) else path
                if new != path and Path(path).is_file() and self._trainer.is_global_zero:
                    _copy(Path(path), Path(new))
                return new

            paths = {*state["best_k_models"], *(state[name] for name in _PATHS)}
            new = {path: moved(path) for path in paths}
            state |= {name: new[state[name]] for name in _PATHS}
            state["best_k_models"] = {new[k]: v for k, v in state["best_k_models"].items()}
            state["dirpath"] = callback.dirpath

    def restore(
        self, saved: Mapping[str, str | None], own: str, file_of: Callable[[str], Path]
    ) -> None:
        """After callbacks have loaded their states from checkpoint `own`, replace lost bests."""
        for callback in self._callbacks:
            if callback.state_key not in saved or "://" in callback.best_model_path:
                continue
            uuid = saved[callback.state_key] or own
            self._best[callback.state_key] = _best_of(callback), uuid
            if self._trainer.is_global_zero and not Path(callback.best_model_path).exists():
                try:
                    _copy(file_of(uuid), Path(callback.best_model_path))
                except CheckpointNotFound:
                    continue  # Lightning names the file if the script ever asks for it.


def _best_of(callback: Any) -> str:
    return f"{callback.best_model_path} {callback.best_model_score}"


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, target)
