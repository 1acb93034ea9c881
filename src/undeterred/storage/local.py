"""A checkpoint's or an artifact's files, in a folder on a disk."""

import contextlib
import dataclasses
import json
import logging
import os
import stat
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from undeterred.errors import CheckpointNotFound, NotFoundException, StorageError
from undeterred.journal.records import FileDigest
from undeterred.storage import files
from undeterred.storage.backend import Content, Digests, FileFacts, Lost, StoredFile, Vanished
from undeterred.system.disk import writing_to
from undeterred.system.home import Home

logger = logging.getLogger(__name__)


class LocalFolder:
    """A `StorageBackend`. Its files are written and read where they lie, so nothing is staged."""

    def __init__(self, home: Home, location: str) -> None:
        self._location = location
        self._path = home.locate(location)

    @property
    def name(self) -> str:
        return self._path.name

    def shown(self) -> str:
        return str(self._path.resolve())

    def try_out(self) -> None:
        with writing_to(self._path):
            self._path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()

    def begin(self, staging: Path) -> Path:
        with writing_to(self._path.parent):
            self._path.mkdir(parents=True)
        return self._path

    def finish(self, folder: Path, known: Digests) -> dict[str, FileDigest]:
        return files.seal(folder, known)

    def readable(self, listed: Digests | None, staging: Path) -> Path:
        if listed is None and not (self._path / files.METADATA_FILE).exists():
            raise CheckpointNotFound(f"There is no checkpoint at {self._path}.")
        self.require_present(listed or {})
        return self._path

    def require_present(self, listed: Digests) -> None:
        files.require_present(self._path, listed)

    def flaw(self, listed: Digests) -> str | None:
        try:
            if not any(_is_there(self._path / name) for name in listed):
                raise Vanished(f"{self._path} is gone.")
            flaws = (_flaw(self._path, name, digest) for name, digest in listed.items())
            return next(filter(None, flaws), None)
        except OSError as error:
            raise StorageError(f"Cannot read {self._path}: {error.strerror}.") from None

    def files(self, listed: Collection[str]) -> dict[str, StoredFile]:
        root, real_root = self._path, self._path.resolve()
        for name in listed:
            if not (root / name).exists():
                raise Lost(root / name)
            # A sealed folder may hold links within itself, and any file may have become one since.
            if not (root / name).resolve().is_relative_to(real_root):
                raise NotFoundException(f"{name!r} has become a link that leads out of {root}.")
            if not os.access(root / name, os.R_OK):
                raise NotFoundException(f"{name!r} in {root} cannot be read.")
        return {name: LocalFile(root / name) for name in listed}

    def is_known_gone(self) -> bool:
        return not self._path.exists()

    def locations_of(self, names: Collection[str]) -> list[str]:
        """Leave out what lies beyond a link, which is listed but belongs to someone else."""
        real_root = self._path.resolve()
        own = (n for n in names if (self._path / n).parent.resolve().is_relative_to(real_root))
        return [str(Path(self._location, name)) for name in own]

    def is_worth_trying(self) -> bool:
        return True

    def remove(self) -> None:
        try:
            _remove(self._path)
        except OSError as error:
            logger.warning("Cannot remove %s, so remove it by hand: %s", self._path, error)


@dataclasses.dataclass(frozen=True)
class LocalFile:
    """A `StoredFile` on a disk."""

    path: Path

    def facts(self) -> FileFacts:
        return _facts(self.path.stat())

    @contextlib.contextmanager
    def opened(self) -> Iterator[Content]:
        """Open the file as it is now: a running trial may add to it, or replace it."""
        with self._reading():
            file = self.path.open("rb")
        with file:
            status = os.fstat(file.fileno())
            yield Content(status.st_size, _facts(status), self._blocks(file, status.st_size))

    def _blocks(self, file: IO[bytes], left: int) -> Iterator[bytes]:
        with self._reading():
            while left:
                if not (block := file.read(min(left, files.BLOCK_BYTES))):
                    raise StorageError(f"{self.path} shrank while it was being sent.")
                left -= len(block)
                yield block

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"Cannot read {self.path}: {error.strerror}.") from None


def _is_there(path: Path) -> bool:
    """Unlike `Path.exists`, this never takes a refusal or a failing disk for an absence."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _flaw(folder: Path, name: str, digest: FileDigest) -> str | None:
    if not _is_there(path := folder / name):
        return f"{path} is missing."
    if name.endswith("/") or (path.stat().st_size == digest.size and files.digest(path) == digest):
        return None
    if name == files.METADATA_FILE:  # Users may edit this one.
        with contextlib.suppress(ValueError):
            json.loads(path.read_bytes())
            return None
    return f"{path} has changed since it was stored."


def _facts(status: os.stat_result) -> FileFacts:
    return FileFacts(status.st_mode & 0o777, status.st_mtime_ns)


def _remove(path: Path) -> None:
    """Unlike `shutil.rmtree`, this gets past read-only folders and another process's removal."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()  # A link goes, and never what it points to.
            return
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            path.chmod(stat.S_IRWXU)
        for entry in list(path.iterdir()):
            _remove(entry)
        path.rmdir()
