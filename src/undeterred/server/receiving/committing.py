"""Put delivered checkpoints and artifacts where the store chooses, never where a sender says."""

import contextlib
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeGuard

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.rows import CheckpointState
from undeterred.journal import records
from undeterred.journal.records import FileDigest
from undeterred.link.http import validation
from undeterred.link.http.messages import BadDelivery
from undeterred.link.http.validation import Commit
from undeterred.server.receiving import incoming
from undeterred.server.receiving.incoming import Incoming
from undeterred.storage import code_copies, locations
from undeterred.system.home import IN_THE_STORE, Home


class FileCommitter:
    """For one trial. If its checkpoints' `storage` is a bucket, its node uploads them itself."""

    def __init__(self, home: Home, trial_id: int, storage: str, arrived: Incoming) -> None:
        self._home = home
        self._trial_id = trial_id
        self._storage = storage
        self._is_bucket = locations.is_url(storage)
        self._incoming = arrived

    def needs_files(self, record: records.Record) -> TypeGuard[Commit]:
        is_uploaded = self._is_bucket and type(record) is records.CheckpointSaved
        return validation.is_commit(record) and not is_uploaded

    @contextlib.contextmanager
    def copied_out(self, commits: Sequence[Commit]) -> Iterator[dict[str, Path]]:
        """Checkpoints that go outside the store, by UUID. The write lock cannot wait for a copy."""
        copies = {}
        with contextlib.ExitStack() as stack:
            is_outside = self._storage != IN_THE_STORE
            if is_outside and not self._incoming.missing(digests(commits)):
                for commit in commits:
                    if isinstance(commit, records.CheckpointSaved):
                        near = self._home.locate(self._storage)
                        copy = self._incoming.assembled(commit.files, near)
                        copies[commit.uuid] = stack.enter_context(copy)
            yield copies

    def filed(
        self,
        connection: sa.Connection,
        batch: Iterable[records.Record],
        copies: Mapping[str, Path],
        undoing: contextlib.ExitStack,
    ) -> Iterator[records.Record]:
        """Put each commit's files in place, and give the records that say where."""
        begun: set[str] = set()
        for record in batch:
            if type(record) is records.CheckpointBegun:
                # Any other checkpoint has no folder here until it is whole.
                if self._is_bucket:
                    if record != self._beginning(connection, record.uuid):
                        raise BadDelivery(f"{record.uuid} is not in its experiment's storage.")
                    begun.add(record.uuid)
                    yield record
            elif type(record) is records.CheckpointSaved:
                if not self._is_bucket:
                    beginning = self._beginning(connection, record.uuid)
                    self._put(record, copies.get(record.uuid), beginning.location, undoing)
                    yield beginning
                elif not (record.uuid in begun or self._is_under_way(connection, record.uuid)):
                    raise BadDelivery(f"Trial {self._trial_id} has not begun {record.uuid}.")
                yield record
            elif type(record) is records.ArtifactSaved and validation.is_commit(record):
                trial = self._home.trial(self._trial_id).relative_to(self._home.root)
                location = f"{trial}/artifacts/{uuid.uuid4()}"
                self._put(record, None, location, undoing)
                yield msgspec.structs.replace(record, location=location, automatic=False)
            else:
                yield record

    def reuse_code(self, commits: Iterable[Commit], code: str) -> None:
        """Take checkpoints' code from earlier checkpoints, so that it need not be sent again."""
        wanted = [i for c in commits for i in c.files.items() if code_copies.is_code(i[0])]
        if wanted and (earlier := code_copies.latest_checkpoint(self._home, code)):
            for name, digest in wanted:
                self._incoming.adopt(earlier / name, digest)

    def share_code(self, commits: Iterable[Commit], code: str) -> None:
        """Link the code of checkpoints that have been filed to that of others."""
        for commit in commits:
            if isinstance(commit, records.CheckpointSaved):
                folder = self._home.locate(f"{self._storage}/{commit.uuid}")
                code_copies.share_checkpoint(self._home, code, folder)

    def _beginning(self, connection: sa.Connection, name: str) -> records.CheckpointBegun:
        if connection.scalar(sa.select(t.checkpoints.c.id).filter_by(uuid=name)):
            raise BadDelivery(f"There is a checkpoint {name} already.")
        return records.CheckpointBegun(name, f"{self._storage}/{name}")

    def _is_under_way(self, connection: sa.Connection, name: str) -> bool:
        own = {"uuid": name, "trial_id": self._trial_id, "state": CheckpointState.ACTIVE}
        return connection.scalar(sa.select(t.checkpoints.c.id).filter_by(**own)) is not None

    def _put(
        self, commit: Commit, copy: Path | None, location: str, undoing: contextlib.ExitStack
    ) -> None:
        target = self._home.locate(location)
        made = contextlib.nullcontext(copy) if copy else self._incoming.assembled(commit.files)
        with made as new:
            incoming.move(new, target)
        undoing.callback(shutil.rmtree, target, ignore_errors=True)


def digests(commits: Iterable[Commit]) -> list[FileDigest]:
    return [d for commit in commits for name, d in commit.files.items() if not name.endswith("/")]
