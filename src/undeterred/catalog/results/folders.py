"""The files that a store holds outside its catalog: listing them, and reading them as streams.

A trial's links lead to data, so none in its own folders is listed or followed.
"""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from undeterred.errors import CheckpointNotFound, NotFoundException, StorageError
from undeterred.journal.records import ArtifactKind, FileDigest
from undeterred.storage import files, locations, snapshot
from undeterred.storage.backend import (
    Digests,
    FileFacts,
    Lost,
    StorageBackend,
    StoredFile,
    blocks_of,
)
from undeterred.storage.local import LocalFolder
from undeterred.system.home import Home

if TYPE_CHECKING:  # They bring SQLAlchemy, and every trial imports this module.
    from undeterred.catalog.entities.checkpoints import Checkpoints
    from undeterred.catalog.entities.experiments import Catalog
    from undeterred.catalog.results.attachments import Artifacts

MODEL_DIR = "model_dir"
LATEST = "latest"


class CheckpointFolder(msgspec.Struct, frozen=True, tag="checkpoint"):
    uuid: str


class ArtifactFolder(msgspec.Struct, frozen=True, tag="artifact"):
    """An artifact's files. `location` tells it from a later artifact of the same name."""

    trial_id: int
    name: str
    location: str


class WorkingFolder(msgspec.Struct, frozen=True, tag="work"):
    trial_id: int


class ModelFolder(msgspec.Struct, frozen=True, tag="model_dir"):
    trial_id: int


_Sealed = CheckpointFolder | ArtifactFolder
_Loose = WorkingFolder | ModelFolder
Folder = _Sealed | _Loose


class Files:
    """Lists and reads the files of checkpoints, artifacts, trials' folders and code."""

    def __init__(
        self, home: Home, catalog: "Catalog", checkpoints: "Checkpoints", artifacts: "Artifacts"
    ) -> None:
        self._home = home
        self._catalog = catalog
        self._checkpoints = checkpoints
        self._artifacts = artifacts

    def working(self, trial_id: int, include_code: bool = False) -> dict[str, int]:
        """List a working folder's sizes by path. `include_code` adds the unchanged code."""
        root = self._loose(WorkingFolder(trial_id))
        found = _sizes(root)
        code = self._catalog.experiment(self._catalog.trial(trial_id).experiment_id).snapshot
        if code and found and not include_code:
            for name, content in snapshot.read(self._home, code, found.__contains__):
                if found[name] == len(content) and (root / name).read_bytes() == content:
                    del found[name]
        return found

    def model_dir(self, trial_id: int) -> dict[str, int]:
        """Sizes by path, in the folder that callbacks know by that name."""
        return _sizes(self._loose(ModelFolder(trial_id)))

    def latest_folders(self, trial_id: int) -> list[str]:
        """The folders in `model_dir` that a `latest` link beside them leads to."""
        root = self._loose(ModelFolder(trial_id))
        links = (Path(parent, LATEST) for parent, _, _ in _walk(root))
        targets = ((link, link.readlink()) for link in links if link.is_symlink())
        return [
            str((link.parent / to).relative_to(root)) for link, to in targets if to == Path(to.name)
        ]

    def locate(self, folder: Folder) -> str:
        """Return a folder's path on the store's machine, or its URL."""
        if isinstance(folder, _Loose):
            return str(self._loose(folder).resolve())
        return self._sealed(folder)[0].shown()

    def describe(self, folder: Folder, names: Sequence[str]) -> dict[str, FileFacts]:
        """Return the mode and time of some files, which must all exist."""
        return {name: file.facts() for name, file in self.members(folder, names).items()}

    def read(self, folder: Folder, name: str) -> Iterator[bytes]:
        return blocks_of(self.members(folder, [name])[name])

    def digests(self, folder: _Sealed) -> dict[str, FileDigest]:
        """The files that a download gets, with the sizes and hashes to check them against."""
        return dict(self._sealed(folder)[1])

    def code(self, experiment_id: int) -> tuple[Home, str]:
        """Where an experiment's snapshot lies, and its name there."""
        if (code := self._catalog.experiment(experiment_id).snapshot) is None:
            raise NotFoundException(f"Experiment {experiment_id} was recorded without its code.")
        return self._home, code

    def read_code(self, experiment_id: int) -> Iterator[bytes]:
        """Read an experiment's snapshot, as a `.tar.gz` file."""
        if not (archive := snapshot.archive(*self.code(experiment_id))).exists():
            raise NotFoundException(f"Experiment {experiment_id} has lost its code, {archive}.")
        return files.blocks(archive)

    def members(self, folder: Folder, names: Sequence[str]) -> dict[str, StoredFile]:
        """Some of a folder's files, which are all there. No name can lead anywhere else."""
        try:
            if isinstance(folder, _Loose):
                root = self._loose(folder)
                for name in names:
                    if not files.is_inside(name) or not _is_plain_file(root, name):
                        raise _no_file(root, name)
                return LocalFolder(self._home, str(root)).files(names)
            backend, listed = self._sealed(folder)
            for name in names:
                if not files.is_inside(name) or name not in listed:
                    raise _no_file(backend.shown(), name)
            return backend.files({name: listed[name] for name in names})
        except Lost as lost:
            raise _lost(folder, str(lost)) from None

    def _sealed(self, folder: _Sealed) -> tuple[StorageBackend, Digests]:
        if isinstance(folder, CheckpointFolder):
            checkpoint = self._checkpoints.get(folder.uuid)
            return locations.backend(self._home, checkpoint.location), checkpoint.files
        row = self._artifacts.find(self._catalog.trial(folder.trial_id).id, folder.name)
        if not row or row.location != folder.location or row.kind is ArtifactKind.REFERENCE:
            raise _lost(folder, folder.location)
        return locations.backend(self._home, row.location), row.files

    def _loose(self, folder: _Loose) -> Path:
        trial = self._home.trial(self._catalog.trial(folder.trial_id).id)
        if isinstance(folder, ModelFolder):
            return trial / MODEL_DIR
        # With a startup hook it is a link of ours, to the latest attempt's folder.
        work = Path(os.path.realpath(trial / "work"))
        is_ours = work.name == "work" and work.is_relative_to(trial.resolve())
        return work if is_ours else trial / "work"


def _walk(root: Path) -> Iterable[tuple[str, list[str], list[str]]]:
    return () if root.is_symlink() else os.walk(root)


def _sizes(root: Path) -> dict[str, int]:
    found = {}
    for parent, folders, names in _walk(root):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for path in (Path(parent, n) for n in names if not n.endswith((".pyc", ".pyo"))):
            try:
                status = path.lstat()
            except FileNotFoundError:
                continue  # A running trial has just removed it.
            if stat.S_ISREG(status.st_mode):
                found[str(path.relative_to(root))] = status.st_size
    return dict(sorted(found.items()))


def _is_plain_file(root: Path, name: str) -> bool:
    path = root.parent.resolve() / root.name / name
    try:
        return Path(os.path.realpath(path)) == path and path.is_file()
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            return False
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None


def _no_file(root: Path | str, name: str) -> NotFoundException:
    return NotFoundException(f"There is no file {name!r} in {root}.")


def _lost(folder: Folder, path: str) -> NotFoundException:
    if isinstance(folder, CheckpointFolder):
        return CheckpointNotFound(f"Checkpoint {folder.uuid} has lost {path}.")
    if isinstance(folder, ArtifactFolder):
        return NotFoundException(
            f"Artifact {folder.name!r} has lost {path}. If it was replaced, fetch it again."
        )
    return NotFoundException(f"Trial {folder.trial_id} has just removed {path}.")
