import atexit
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from undeterred.catalog.results.attachments import ArtifactRow
from undeterred.catalog.results.folders import ArtifactFolder
from undeterred.client import _downloads
from undeterred.client._downloads import file_name
from undeterred.client._metrics import utc
from undeterred.errors import StorageError
from undeterred.journal.records import ArtifactKind, FileDigest
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest
from undeterred.storage import files
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.tracking.artifacts import is_url
from undeterred.tracking.objects import FORMATS


class Artifact:
    """A file or an object that a trial stored, as it was when this was fetched.

    `files` has the size of each stored file. A reference has none, and has a `target` instead.
    """

    def __init__(self, home: Home, row: ArtifactRow) -> None:
        self._home = home
        self._row = row
        self.trial_id = row.trial_id
        self.name = row.name
        self.kind: str = row.kind.value
        self.time = utc(row.time)
        self.metadata = row.metadata
        self.files = {name: file.size for name, file in row.files.items() if not name.endswith("/")}
        self.size = sum(self.files.values())
        self.target = row.location if row.kind is ArtifactKind.REFERENCE else None

    def __repr__(self) -> str:
        return f"Artifact(name={self.name!r}, kind={self.kind!r}, trial_id={self.trial_id})"

    def load(self) -> Any:
        """Return the value, as the type that went in.

        A file, folder or glob gives the path of a private copy, which lasts until this process
        ends. A reference gives its path, or its URL as a string.
        """
        if self.target is not None:
            return self.target if is_url(self.target) else Path(self.target)
        if self._row.kind not in FORMATS:
            return self.download(tempfile.mkdtemp(dir=_copies().name))
        with tempfile.TemporaryDirectory(prefix="undeterred-artifact-") as folder:
            return FORMATS[self._row.kind].read(self.download(folder))

    def download(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Copy its files into the folder `path`, by default `artifacts/<name>`.

        Return that folder for a folder or a glob, and otherwise the one file. Each is checked
        against its recorded hash, and no different file is overwritten.
        """
        if self.target is not None:
            raise InvalidRequest(f"Artifact {self.name!r} only refers to {self.target}.")
        source = ArtifactFolder(self.trial_id, self.name, self._row.location)
        target = (
            Path("artifacts", file_name(self.name)) if path is None else Path(path).expanduser()
        )
        with connect(self._home) as service, writing_to(target):
            if _downloads.is_within(service.files, source, target):
                raise StorageError(
                    f"{target} is where artifact {self.name!r} is stored. Choose another."
                )
            listed = service.files.digests(source)
            _downloads.require_inside(listed)
            missing = {n: file for n, file in listed.items() if not self._holds(target, n, file)}
            _downloads.copy_sealed(service.files, source, missing, target)
        if self._row.kind in (ArtifactKind.FOLDER, ArtifactKind.GLOB):
            return target
        if not listed:
            raise InvalidRequest(
                f"Artifact {self.name!r} holds credentials, so stays in the store."
            )
        (name,) = listed
        return target / name

    def _holds(self, target: Path, name: str, digest: FileDigest) -> bool:
        path = target / name
        if not os.path.lexists(path):
            return False
        if name.endswith("/") and path.is_dir():
            return True
        if path.is_file() and files.digest(path) == digest:
            return True
        raise StorageError(
            f"{path} is not that of artifact {self.name!r}. Choose another folder, or remove it."
        )


@functools.cache
def _copies() -> "tempfile.TemporaryDirectory[str]":
    """Removed at exit, so that a loaded path outlives the `Artifact` that gave it."""
    folder = tempfile.TemporaryDirectory(prefix="undeterred-artifacts-")
    atexit.register(folder.cleanup)
    return folder
