"""The folders in which an attempt writes its checkpoints and artifacts, and reads others'."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.errors import CheckpointNotFound
from undeterred.journal.records import FileDigest
from undeterred.journal.spec import AttemptSpec
from undeterred.storage import files, locations
from undeterred.storage.backend import StorageBackend, staging_in
from undeterred.storage.code_copies import CheckpointCode
from undeterred.system.disk import writing_to
from undeterred.system.home import Home

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow


class FileArea:
    """An attempt's files in a store whose folder it can reach. `SpoolArea` is the remote kind."""

    def __init__(self, spec: AttemptSpec, code_home: Home | None = None) -> None:
        self.home = Home(Path(spec.home))
        self.trial_folder = spec.trial_folder
        self._storage = spec.storage
        self._staging = staging_in(spec.folder)
        self.code = CheckpointCode(code_home or self.home, spec.snapshot, self._staging)
        self._uncommitted: set[Path] = set()

    def begin(self, location: str) -> Path:
        """Make the folder to fill for a location. A bucket's is a staging folder."""
        folder = self._backend(location).begin(self._staging)
        self._uncommitted.add(folder)
        return folder

    def abandon(self, folder: Path) -> None:
        """Remove a folder, unless it is finished and so may already be in the journal."""
        if folder in self._uncommitted:
            self._uncommitted.remove(folder)
            shutil.rmtree(folder, ignore_errors=True)

    def finish(
        self, location: str, folder: Path, known: dict[str, FileDigest]
    ) -> dict[str, FileDigest]:
        """Store a folder durably, and return its files' hashes, of which some are `known`."""
        digests = self._backend(location).finish(folder, known)
        self._uncommitted.discard(folder)
        return digests

    def finish_checkpoint(self, folder: Path, metadata: Mapping[str, Any]) -> dict[str, FileDigest]:
        """Add the metadata and the attempt's code to a checkpoint's folder, and `finish` it."""
        with writing_to(folder):
            files.write_metadata(folder / files.METADATA_FILE, metadata)
        return self.finish(f"{self._storage}/{folder.name}", folder, self.code.finish(folder))

    def read(self, row: "CheckpointRow") -> Path:
        """Return a checkpoint's own folder, or a download of it."""
        return self._backend(row.location).readable(row.files, self._staging)

    def find_unlisted(self, name: str) -> Path | None:
        """Return a folder in the checkpoint storage that this store did not write."""
        if files.is_inside(name):
            with contextlib.suppress(CheckpointNotFound):
                return self._backend(f"{self._storage}/{name}").readable(None, self._staging)
        return None

    def find_spooled(self, storage_id: str) -> Path | None:
        """Return a checkpoint that can be read without asking the store. Only a spool has any."""
        return None

    def forget(self, storage_id: str) -> None:
        """Stop offering a deleted checkpoint through `find_spooled`."""

    def _backend(self, location: str) -> StorageBackend:
        return locations.backend(self.home, location, for_a_run=True)
