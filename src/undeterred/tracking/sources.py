"""The user's files that an artifact is copied from: a file, a folder or a glob's matches."""

import contextlib
import glob
import itertools
import logging
import os
import re
import shutil
from pathlib import Path

from undeterred.journal.records import ArtifactKind
from undeterred.link.base import Link
from undeterred.storage import files, private_files
from undeterred.system.home import Home

logger = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?[]")
_ARTIFACT_FOLDER = "????????-????-????-????-????????????"


class Source:
    """Files to copy, all listed and checked before any is copied. Links are followed."""

    def __init__(self, given: str, link: Link) -> None:
        self._own_trial = link.trial_folder()
        root = Path(link.spec.home).resolve()
        self._stores_names: dict[Path, tuple[str, ...]] = {root: Home.CONTENTS}
        storage = (root / (link.spec.artifact_storage or self._own_trial / "artifacts")).resolve()
        self._stores_names[storage] = (*self._stores_names.get(storage, ()), _ARTIFACT_FOLDER)
        self._storage = storage
        self._folders: list[Path] = []
        self._files: dict[Path, tuple[int, int]] = {}
        self._met_the_store = False

        self._path = path = Path(os.path.expanduser(given))  # noqa: PTH111  # Path's can raise.
        if not given or not os.path.lexists(path):
            self.kind = ArtifactKind.GLOB
            self._base = Path(*itertools.takewhile(lambda p: not _WILDCARD.search(p), path.parts))
            self._add_matches(given)
        elif path.is_dir():
            self.kind, self._base = ArtifactKind.FOLDER, path
            self._add_contents(path)
        else:
            self.kind, self._base = ArtifactKind.FILE, path.parent
            self._add_file(path)
        if self._met_the_store:
            logger.warning("%s holds files of the store, which are left out.", given)

    def copy_to(self, folder: Path) -> None:
        for path in self._folders:
            (folder / path.relative_to(self._base)).mkdir()
        for path in self._files:
            copy = folder / path.relative_to(self._base)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)

    def require_deletable(self) -> None:
        """A managed trial's working folder lies in the store, and is the trial's to change."""
        real = (self._base if self.kind is ArtifactKind.GLOB else self._path).resolve()
        is_own = real.is_relative_to(self._own_trial) and not real.is_relative_to(self._storage)
        if not is_own and any(map(self._is_the_stores, (real, *real.parents))):
            raise ValueError(f"delete_after_upload cannot delete {self._path}: it is the store's.")

    def delete(self) -> None:
        """Delete what was copied and has not changed since. A link goes, and never its target."""
        if self._path.is_symlink():
            self._unlink(self._path)
            return
        for path, version in self._files.items():
            if not self._is_beyond_a_link(path):
                self._unlink(path, version)
            elif self.kind is ArtifactKind.GLOB:
                logger.warning("delete_after_upload left %s: it lies beyond a link.", path)
        if self.kind is ArtifactKind.FOLDER:
            for path in (*reversed(self._folders), self._path):
                if not self._is_beyond_a_link(path):
                    with contextlib.suppress(OSError):  # It holds something that was not stored.
                        (path.unlink if path.is_symlink() else path.rmdir)()

    def _add_matches(self, given: str) -> None:
        # Unlike `Path.glob`, this takes absolute patterns and skips hidden files, as a shell does.
        matches = glob.glob(str(self._path), recursive=True)  # noqa: PTH207
        for path in (Path(match) for match in sorted(matches) if not Path(match).is_dir()):
            folders = self._folders_above(path)
            if not any(map(self._leaves_out, (*folders, path))):
                for folder in folders:
                    self._require_no_loop(folder)
                self._add_file(path)
        if not self._files and self._met_the_store:
            raise ValueError(f"Only the store's own files match {given!r}.")
        if not self._files:
            raise ValueError(
                f"No file matches {given[:200]!r}{'...' * (len(given) > 200)}. "
                "A string is a path, a glob or a URL: to store text, pass text.encode()."
            )

    def _add_contents(self, folder: Path) -> None:
        _require_storable(folder, name="")
        for path in sorted(folder.iterdir()):
            if self._leaves_out(path):
                continue
            if path.is_dir():
                self._require_no_loop(path)
                _require_storable(path, path.name)
                self._folders.append(path)
                self._add_contents(path)
            else:
                self._add_file(path)

    def _add_file(self, path: Path) -> None:
        if not path.is_file():
            what = "is not a regular file" if path.exists() else "links to nothing"
            raise ValueError(f"Cannot store {str(path)!r}: it {what}.")
        _require_storable(path, str(path.relative_to(self._base)))
        self._files[path] = _version(path)

    def _folders_above(self, path: Path) -> list[Path]:
        """Those between the base and `path`, outermost first."""
        return [self._base / parent for parent in path.relative_to(self._base).parents][-2::-1]

    def _is_beyond_a_link(self, path: Path) -> bool:
        return any(folder.is_symlink() for folder in self._folders_above(path))

    def _require_no_loop(self, folder: Path) -> None:
        if folder.is_symlink():
            above = (self._base, *self._folders_above(folder))
            if any(outer.resolve().is_relative_to(folder.resolve()) for outer in above):
                raise ValueError(f"Cannot store {str(folder)!r}: it links to a folder above it.")

    def _leaves_out(self, path: Path) -> bool:
        is_the_stores = self._is_the_stores(Path(os.path.realpath(path)))
        self._met_the_store |= is_the_stores
        return is_the_stores or private_files.stays_behind(path)

    def _is_the_stores(self, real: Path) -> bool:
        return any(map(real.match, self._stores_names.get(real.parent, ())))

    @staticmethod
    def _unlink(path: Path, version: tuple[int, int] | None = None) -> None:
        try:
            if version is None or path.is_symlink() or _version(path) == version:
                path.unlink()
            else:
                logger.warning("delete_after_upload left %s: it changed while being stored.", path)
        except OSError as error:
            logger.warning("delete_after_upload left %s: %s.", path, error.strerror)


def _require_storable(path: Path, name: str) -> None:
    if not files.is_utf8(name):
        raise ValueError(f"Cannot store {str(path)!r}: its name is not UTF-8. Rename it.")
    if not os.access(path, os.R_OK):
        raise ValueError(f"Cannot store {str(path)!r}: there is no permission to read it.")


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
