"""Check the files of checkpoints and artifacts against what the catalog says of them."""

import contextlib
import functools
from collections.abc import Iterator

from undeterred.catalog import checks
from undeterred.catalog.results.attachments import ArtifactRow
from undeterred.catalog.rows import CheckpointRow
from undeterred.catalog.store import Store
from undeterred.doctor.findings import Finding, Progress
from undeterred.errors import NotFoundException, StorageError, UndeterredError
from undeterred.storage import code_copies, files, locations, snapshot
from undeterred.storage.backend import Lost, StorageBackend, Vanished
from undeterred.storage.buckets.bucket import Changed
from undeterred.system.home import Home

_NO_REPAIR = "There is no other copy, so put it back from a backup if you have one."


class Inspection:
    """Checks the files of checkpoints and artifacts.

    Anything may be deleted or replaced while it is read, so a flaw counts only if its row is still
    the same afterwards.
    """

    def __init__(self, store: Store, progress: Progress, *, quick: bool) -> None:
        self._store = store
        self._progress = progress
        self._quick = quick
        # So that a bucket which does not answer is waited for, and reported, only once.
        self._out_of_reach: set[str] = set()

    def of_checkpoints(self) -> Iterator[Finding]:
        with self._store.database.reading() as connection:
            uuids = checks.stored_checkpoints(connection)
        for uuid in self._progress(uuids, "Checkpoints"):
            if row := self._checkpoint(uuid):
                title = f"Checkpoint {uuid} of trial {row.trial_id}, at step {row.step},"
                try:
                    flaw = self._flaw(row)
                except UndeterredError as error:
                    finding = Finding("checkpoint", f"{title} cannot be checked. {error}")
                else:
                    if flaw is None:
                        continue
                    mark = functools.partial(self._mark, row, flaw)
                    finding = Finding("checkpoint", f"{title} is damaged. {flaw}", mark)
                if (now := self._checkpoint(uuid)) and now.files == row.files:
                    yield finding

    def of_artifacts(self) -> Iterator[Finding]:
        with self._store.database.reading() as connection:
            rows = checks.stored_artifacts(connection)
        for row in self._progress(rows, "Artifacts"):
            try:
                problem = (flaw := self._flaw(row)) and f"is damaged. {flaw} {_NO_REPAIR}"
            except UndeterredError as error:
                problem = f"cannot be checked. {error}"
            now = self._store.artifacts.find(row.trial_id, row.name) if problem else None
            if now and now.location == row.location:
                title = f"Artifact {row.name!r} of trial {row.trial_id}"
                yield Finding("artifact", f"{title} {problem}")

    def _checkpoint(self, uuid: str) -> CheckpointRow | None:
        try:
            return self._store.checkpoints.get(uuid)
        except NotFoundException:
            return None

    def _mark(self, row: CheckpointRow, flaw: str) -> str:
        self._restore_code(row)
        if self._flaw(row) is None:
            return "Its code is restored from the snapshot. The changed files are in lost+found."
        self._store.checkpoints.mark_damaged(row, flaw)
        return "It is no longer listed or resumed from. Nothing of it was deleted."

    def _restore_code(self, row: CheckpointRow) -> None:
        """Rewrite changed code in place, which mends every checkpoint that shares it."""
        home, folder = self._store.home, self._store.home.locate(row.location)
        shared = {name for name in row.files if code_copies.is_shared(folder, name)}
        if not (code := self._store.catalog.experiment(row.experiment_id).snapshot):
            return
        with contextlib.suppress(UndeterredError, OSError):
            for inner, content in snapshot.read(home, code, lambda n: f"code/{n}" in shared):
                path, digest = folder / "code" / inner, row.files[f"code/{inner}"]
                if files.hash_of([content]) == digest.sha256 and files.digest(path) != digest:
                    code_copies.restore(
                        path, content, home.lost_and_found / row.uuid / "code" / inner
                    )

    def _flaw(self, row: CheckpointRow | ArtifactRow) -> str | None:
        """Raises an `UndeterredError` if it cannot tell."""
        storage = row.location.rpartition("/")[0]
        if not row.files or storage in self._out_of_reach:
            return None
        backend = locations.backend(self._store.home, row.location)
        try:
            return _flaw_in_sizes(backend, row) if self._quick else backend.flaw(row.files)
        except Vanished as error:
            if _is_inside(self._store.home, row.location):
                return str(error)
            raise StorageError(f"{error} Mount its storage, or else delete it.") from None
        except UndeterredError as error:
            if not locations.is_url(storage):
                raise
            self._out_of_reach.add(storage)
            raise StorageError(f"{error} The others that are there are passed over.") from None


def _flaw_in_sizes(backend: StorageBackend, row: CheckpointRow | ArtifactRow) -> str | None:
    """A bucket compares sizes as it lists its files."""
    listed = {name: digest for name, digest in row.files.items() if not name.endswith("/")}
    try:
        stored = backend.files(listed)
    except Lost:
        return backend.flaw(row.files)  # Which tells a lost file from a disk that is not there.
    except Changed as changed:
        return str(changed)
    for name, file in stored.items():
        if file.path and name != files.METADATA_FILE:  # Users may edit that one.
            with file.opened() as content:
                if content.size != listed[name].size:
                    return f"{file.path} has changed since it was stored."
    return None


def _is_inside(home: Home, location: str) -> bool:
    """Whether it is on the store's own disk, which is known to be mounted."""
    path = home.locate(location)
    return not locations.is_url(location) and path.resolve().is_relative_to(home.root.resolve())
