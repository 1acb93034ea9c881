"""The folders in which an attempt and its callbacks keep files of their own."""

import contextlib
import dataclasses
import itertools
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from undeterred import core
from undeterred.catalog.results.folders import LATEST
from undeterred.harness.plan import TrainingLoop, ValidationLoop
from undeterred.system.disk import writing_to

_LOGS = "logs"

_of_this_attempt: ContextVar[Path | None] = ContextVar("artifact_dir", default=None)


def setup_artifact_dir(model_dir: str | os.PathLike[str], mode: str = "") -> Path:
    """Make a new folder in `model_dir/logs/mode`, and point the `latest` link beside it at it.

    Given a running trial's `model_dir` and no `mode`, it returns the attempt's own folder, which
    all ranks share.
    """
    if Path(mode).name != mode or mode in ("..", LATEST):
        raise ValueError(f"mode must be empty or a folder's name, such as 'eval', not {mode!r}.")
    parent, current = Path(model_dir, _LOGS, mode), _of_this_attempt.get()
    if current is not None and current.parent.resolve() == parent.resolve():
        return current
    return _new_folder(parent, first_number=1)


@contextlib.contextmanager
def attempt_folders(
    model_dir: Path, attempt: int, ranks: core.DistributedContext
) -> Iterator[tuple[Path, Path]]:
    """The artifact folder and the summary folder. The chief chooses their name."""
    logs = model_dir / _LOGS
    name = ranks.broadcast(_new_folder(logs, attempt).name if ranks.rank == 0 else None)
    artifact_dir, summary_dir = _made(logs / name), _made(model_dir / name)
    token = _of_this_attempt.set(artifact_dir)
    try:
        yield artifact_dir, summary_dir
    finally:
        _of_this_attempt.reset(token)


@dataclasses.dataclass(frozen=True)
class Executor:
    """One training segment or one validation."""

    artifact_dir: Path


class Executors:
    """Gives each segment and validation a numbered folder.

    Every rank counts alike, so none waits for another. Only the chief writes files.
    """

    def __init__(self, artifact_dir: Path, ranks: core.DistributedContext) -> None:
        self._is_chief = ranks.rank == 0
        self._folder = Path(artifact_dir, "executors").absolute()
        # A callback may have chosen a folder that an earlier attempt used.
        used = (int(path.name) for path in self._folder.glob("*") if path.name.isdecimal())
        last = ranks.broadcast(max(used, default=0) if self._is_chief else None)
        self._numbers = itertools.count(last + 1)

    def begin(self, loop: TrainingLoop | ValidationLoop) -> Executor:
        folder = _made(self._folder / f"{next(self._numbers):06}")
        if self._is_chief:
            with writing_to(folder):
                (folder / "metadata.json").write_text(json.dumps(_metadata(loop)))
                _mark_as_latest(folder)
        return Executor(folder)


def _metadata(loop: TrainingLoop | ValidationLoop) -> dict[str, Any]:
    if isinstance(loop, ValidationLoop):
        return {"stage": "validate", "num_steps": loop.eval_steps}
    schedule = dataclasses.asdict(loop)["checkpoint_steps"]
    return {"stage": "train", "num_steps": loop.train_steps, "checkpoint_steps": schedule}


def _new_folder(parent: Path, first_number: int) -> Path:
    """Make the next numbered folder. `mkdir` succeeds for one process, so none needs a lock."""
    moment, number = time.strftime("%Y%m%d_%H%M%S", time.gmtime()), first_number
    with writing_to(_made(parent)):
        while True:
            folder = parent / f"{moment}_{number}"
            try:
                folder.mkdir()
            except FileExistsError:
                number += 1
            else:
                _mark_as_latest(folder)
                return folder


def _made(folder: Path) -> Path:
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def _mark_as_latest(folder: Path) -> None:
    """Point `latest` at a folder, by renaming, so that a reader always finds a link."""
    link = folder.with_name(f".{LATEST}-{uuid.uuid4().hex}")
    link.symlink_to(folder.name)
    link.replace(folder.with_name(LATEST))
