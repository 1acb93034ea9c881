"""The files that a trial keeps in its own folders. Links lead to data, so none is followed."""

import os
import shutil
import stat
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pathspec

from undeterred.client import _arguments
from undeterred.client._messages import InvalidRequest
from undeterred.errors import NotFoundException, StorageError
from undeterred.store import snapshot
from undeterred.store.disk import writing_to
from undeterred.store.home import Home


@dataclass(frozen=True)
class TrialFolder:
    home: Home
    trial_id: int
    path: Path
    title: str

    @classmethod
    def working(cls, home: Home, trial_id: int) -> "TrialFolder":
        return cls(home, trial_id, home.trial(trial_id) / "work", "working folder")

    @classmethod
    def model_dir(cls, home: Home, trial_id: int) -> "TrialFolder":
        from undeterred.harness._folders import MODEL_DIR

        return cls(home, trial_id, home.trial(trial_id) / MODEL_DIR, MODEL_DIR)

    def sizes(self, code: str | None = None) -> dict[str, int]:
        """By relative path, leaving out the files that are still as in the snapshot `code`."""
        found = {}
        for parent, folders, files in os.walk(self.path):
            folders[:] = [name for name in folders if name != "__pycache__"]
            for path in (Path(parent, n) for n in files if not n.endswith((".pyc", ".pyo"))):
                try:
                    status = path.lstat()
                except FileNotFoundError:
                    continue  # A running trial has just removed it.
                if stat.S_ISREG(status.st_mode):
                    found[str(path.relative_to(self.path))] = status.st_size
        if code and found:
            for name, content in snapshot.read(self.home, code, found.__contains__):
                if found[name] == len(content) and (self.path / name).read_bytes() == content:
                    del found[name]
        return dict(sorted(found.items()))

    def download(
        self, sizes: Mapping[str, int], patterns: Iterable[str] | None, target: Path
    ) -> dict[str, int]:
        """Copy these files, or those of them that match a glob, and return their sizes."""
        names = list(sizes)
        if patterns is not None:
            names = self._matching(names, _arguments.names(patterns))
        if target.resolve().is_relative_to(self.path.resolve()):
            raise StorageError(
                f"{target} is in trial {self.trial_id}'s {self.title}. Choose another."
            )
        for name in names:
            with writing_to(target / name):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                # What is there may be read-only, or a link through which other data would change.
                (target / name).unlink(missing_ok=True)
                shutil.copy2(self.path / name, target / name, follow_symlinks=False)
        return {name: sizes[name] for name in names}

    def copy_latest_links(self, names: Iterable[str], target: Path) -> None:
        """Link `latest` to each folder of these files that such a link beside it leads to."""
        from undeterred.harness._folders import LATEST

        for folder in {parent for name in names for parent in Path(name).parents[:-1]}:
            link = folder.with_name(LATEST)
            stored = self.path / link
            if stored.is_symlink() and stored.readlink() == Path(folder.name):
                with writing_to(target / link):
                    (target / link).unlink(missing_ok=True)
                    (target / link).symlink_to(folder.name)

    def _matching(self, names: Sequence[str], patterns: Sequence[str]) -> list[str]:
        chosen: set[str] = set()
        for pattern in patterns:
            try:
                rule = pathspec.GitIgnoreSpec.from_lines([f"/{pattern.removeprefix('./')}"])
            except ValueError:
                raise InvalidRequest(f"{pattern!r} is not a valid glob.") from None
            if not (matched := set(filter(rule.match_file, names))):
                raise NotFoundException(
                    f"None of trial {self.trial_id}'s listed files matches {pattern!r}."
                )
            chosen |= matched
        return sorted(chosen)
