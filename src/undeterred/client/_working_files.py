"""The files in a trial's working folder. Links lead to data, so they are never followed."""

import os
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path

import pathspec

from undeterred.client._messages import InvalidRequest
from undeterred.errors import NotFoundException, StorageError
from undeterred.store import snapshot
from undeterred.store.disk import writing_to
from undeterred.store.home import Home


def sizes(home: Home, trial_id: int, code: str | None) -> dict[str, int]:
    """By relative path, leaving out the files that are still as in the snapshot `code`."""
    folder = _folder(home, trial_id)
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(parent, name) for name in files if not name.endswith((".pyc", ".pyo"))):
            try:
                status = path.lstat()
            except FileNotFoundError:
                continue  # A running trial has just removed it.
            if stat.S_ISREG(status.st_mode):
                found[str(path.relative_to(folder))] = status.st_size
    if code and found:
        for name, content in snapshot.read(home, code, found.__contains__):
            if found[name] == len(content) and (folder / name).read_bytes() == content:
                del found[name]
    return dict(sorted(found.items()))


def matching(trial_id: int, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            rule = pathspec.GitIgnoreSpec.from_lines([f"/{pattern.removeprefix('./')}"])
        except ValueError:
            raise InvalidRequest(f"{pattern!r} is not a valid glob.") from None
        if not (matched := set(filter(rule.match_file, names))):
            raise NotFoundException(f"None of trial {trial_id}'s listed files matches {pattern!r}.")
        chosen |= matched
    return sorted(chosen)


def download(home: Home, trial_id: int, names: Sequence[str], target: Path) -> None:
    folder = _folder(home, trial_id)
    if target.resolve().is_relative_to(folder.resolve()):
        raise StorageError(f"{target} is in trial {trial_id}'s working folder. Choose another.")
    for name in names:
        with writing_to(target / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            # What is there may be read-only, or a link through which other data would be changed.
            (target / name).unlink(missing_ok=True)
            shutil.copy2(folder / name, target / name, follow_symlinks=False)


def _folder(home: Home, trial_id: int) -> Path:
    return home.trial(trial_id) / "work"
