"""Move journals into the catalog: the store's own files, and what other hosts deliver."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import leases
from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.ingestion import apply
from undeterred.catalog.rows import CheckpointState
from undeterred.catalog.sql import batches
from undeterred.journal.backlog import Backlog
from undeterred.journal.files import JournalFile, RecordBatch, in_order
from undeterred.journal.records import Record
from undeterred.system.home import Home

_POSITIONS = sa.select(t.writers.c.uuid, t.writers.c.position).where(
    t.writers.c.uuid.in_(sa.bindparam("writers", expanding=True))
)
_MOVE = t.writers.update().where(t.writers.c.uuid == sa.bindparam("writer"))
_ENDED = (
    sa.select(t.attempts.c.uuid)
    .select_from(t.attempts.join(t.trials).join(t.experiments))
    .where(t.attempts.c.uuid.in_(sa.bindparam("attempts", expanding=True)))
    .where(t.attempts.c.ended < sa.bindparam("before"), t.experiments.c.managed)
)
_SENDER: "sa.Select[Any]" = (
    sa.select(
        t.attempts.c.trial_id,
        t.trials.c.experiment_id,
        t.attempts.c.number,
        t.experiments.c.snapshot,
        t.experiments.c.storage,
        t.leases.c.username,
    )
    .select_from(t.attempts.join(t.trials).join(t.experiments).outerjoin(t.leases))
    .where(t.attempts.c.uuid == sa.bindparam("uuid"))
)
# A process on another host cannot be checked. But a supervised one has surely gone this long after
# its attempt ended, since a node ends its trials when it loses touch with their supervisor.
_STRAGGLING_SECONDS = 900
# What the values in a record or a request can raise on their way into the catalog.
MALFORMED = (
    *(msgspec.MsgspecError, sa.exc.StatementError),
    *(ValueError, TypeError, OverflowError, RecursionError),
)
_REFUSED_ROW = (sa.exc.IntegrityError, sa.exc.DataError)


class Transaction:
    """Ingests one attempt's records, local or delivered, inside a write transaction."""

    def __init__(self, connection: sa.Connection, attempt: "sa.Row[Any]") -> None:
        self.is_revoked: bool = attempt.revoked
        self._connection = connection
        self._attempt = attempt

    def positions(self, writers: Sequence[str]) -> dict[str, int]:
        return positions_of(self._connection, writers)

    def has_checkpoint(self, uuid: str, *, under_way: bool = False) -> bool:
        """Whether any trial has a checkpoint, or with `under_way`, this one has it uncommitted."""
        query = sa.select(t.checkpoints.c.id).filter_by(uuid=uuid)
        if under_way:
            query = query.filter_by(trial_id=self._attempt.trial_id, state=CheckpointState.ACTIVE)
        return self._connection.scalar(query) is not None

    def ingest(
        self, by_writer: Mapping[str, RecordBatch], admitted: list[Record] | None = None
    ) -> dict[str, str]:
        """Apply writers' records in order, and move each writer's position past them.

        A record that is unknown or cannot be applied is left out, and the rest go on.

        Args:
            by_writer: The records that follow each writer's position.
            admitted: What to apply in their place, where a server has changed another host's.

        Returns:
            Why a record was left out, for each writer whose bytes should be kept as damaged.
        """
        records = in_order([*by_writer.values()]) if admitted is None else admitted
        reasons = {writer: one.malformed for writer, one in by_writer.items() if one.malformed}
        if errors := _apply_what_fits(self._connection, self._attempt, records):
            writers = {id(r): [writer] for writer, one in by_writer.items() for r in one.records}
            for record_id, reason in reversed(errors.items()):
                # A record that the server made may stand for any writer's.
                reasons |= dict.fromkeys(writers.get(record_id, by_writer), reason)
        for writer, batch in by_writer.items():
            moved = {"writer": writer, "position": batch.end}
            if not self._connection.execute(_MOVE, moved).rowcount:
                row = {"uuid": writer, "attempt_id": self._attempt.id, "position": batch.end}
                self._connection.execute(t.writers.insert(), row)
        return reasons


class Ingester:
    """Ingests a store's journals, and deletes the files that are done with.

    Any number of processes may ingest at once. Each writer's position moves in the same
    transaction as its records, so no record is applied twice.
    """

    def __init__(self, home: Home, database: Database) -> None:
        self._folder = home.journals
        self._database = database

    def ingest(self) -> None:
        """Ingest everything written so far, by live processes and by dead ones."""
        if not (files := JournalFile.all_in(self._folder)):
            return
        # Checked without the write lock, so that reading an idle store takes none.
        with self._database.reading() as connection:
            positions = positions_of(connection, [*{file.writer for file in files}])
            over = _long_over(connection, {file.attempt for file in files})
        busy = {file.attempt for file in files if _needs_attention(file, positions, over)}
        for attempt, backlog in self._survey([f for f in files if f.attempt in busy], over).items():
            has_more = True
            while has_more:  # A round at a time, so that other writers get their turn.
                with self._database.writing() as connection:
                    has_more, spent = _ingest_round(connection, attempt, backlog)
                self._delete(spent)

    @contextlib.contextmanager
    def after_ingesting(self, attempt: str) -> Iterator[sa.Connection]:
        """A write transaction that begins by ingesting one attempt's journals."""
        spent: list[JournalFile] = []
        with self._database.writing() as connection:
            files = JournalFile.all_in(self._folder, attempt)
            over = _long_over(connection, {attempt}) if files else set()
            for backlog in self._survey(files, over).values():
                has_more = True
                while has_more:
                    has_more, spent = _ingest_round(connection, attempt, backlog)
            yield connection
        self._delete(spent)

    @contextlib.contextmanager
    def delivery(self, attempt_uuid: str) -> Iterator[Transaction | None]:
        """Yield a transaction for another host's records, or None if there is no such attempt."""
        with self._database.writing() as connection:
            attempt = apply.find_attempt(connection, attempt_uuid)
            yield None if attempt is None else Transaction(connection, attempt)

    def positions(self, writers: Sequence[str]) -> dict[str, int]:
        """Return how far writers' streams have been ingested, without taking the write lock."""
        with self._database.reading() as connection:
            return positions_of(connection, writers)

    def find_sender(self, attempt_uuid: str) -> "sa.Row[Any] | None":
        """Return a remote attempt's ids, its code and storage, and the user who began it."""
        with self._database.reading() as connection:
            return connection.execute(_SENDER, {"uuid": attempt_uuid}).first()

    def adopt_leases(self) -> None:
        """Take over remote scripts' leases, as a server does when it starts listening."""
        with self._database.housekeeping(), self._database.writing() as connection:
            leases.adopt(connection)

    def _delete(self, files: Sequence[JournalFile]) -> None:
        """Delete files, unless only a copy of the catalog has taken their records."""
        if not self._database.is_read_only and os.access(self._folder, os.W_OK):
            for file in files:
                file.path.unlink(missing_ok=True)

    def _survey(self, files: Sequence[JournalFile], over: Collection[str]) -> dict[str, Backlog]:
        return Backlog.survey(
            self._folder, files, lambda file: file.writer_has_gone(if_unknown=file.attempt in over)
        )


def position_of(connection: sa.Connection, writer: str) -> int | None:
    """Return how far a writer's stream has been ingested, if at all."""
    return positions_of(connection, [writer]).get(writer)


def positions_of(connection: sa.Connection, writers: Sequence[str]) -> dict[str, int]:
    found = (connection.execute(_POSITIONS, {"writers": some}) for some in batches(writers))
    return {row.uuid: row.position for rows in found for row in rows}


def _needs_attention(
    file: JournalFile, positions: Mapping[str, int], over: Collection[str]
) -> bool:
    try:
        has_news = file.end() != positions.get(file.writer, 0)
        return has_news or file.writer_has_gone(if_unknown=file.attempt in over)
    except FileNotFoundError:
        return False


def _ingest_round(
    connection: sa.Connection, attempt_uuid: str, backlog: Backlog
) -> tuple[bool, list[JournalFile]]:
    """Return whether to go on, and the files to delete once the transaction commits."""
    if (attempt := apply.find_attempt(connection, attempt_uuid)) is None:
        return False, backlog.files  # Its experiment was deleted.
    positions = positions_of(connection, backlog.writers)
    if not (slices := backlog.next_slices(positions)):
        return False, backlog.spent(positions)
    by_writer = {part.writer: RecordBatch.of(part.data, part.start) for part in slices}
    reasons = Transaction(connection, attempt).ingest(by_writer)
    for part in slices:
        if reason := reasons.get(part.writer):
            backlog.file_of(part).keep_as_damaged(f"a malformed record was left out ({reason})")
    ends = {writer: batch.end for writer, batch in by_writer.items()}
    return not backlog.is_read(positions | ends), backlog.spent(positions | ends)


def _apply_what_fits(
    connection: sa.Connection, attempt: "sa.Row[Any]", batch: list[Record]
) -> dict[int, str]:
    """Apply all records but those that raise, and return why each did, by its `id`.

    They are found by halving. Every reader ingests first, so one would close the store to all.
    """
    try:
        with connection.begin_nested():
            apply.apply(connection, attempt, batch)
        return {}
    except MALFORMED as error:
        cause = getattr(error, "orig", error)
        if isinstance(error, sa.exc.DBAPIError) and not isinstance(error, _REFUSED_ROW):
            raise  # The catalog is at fault, and the records must wait for it.
    if len(batch) <= 1:
        return {id(record): str(cause).partition("\n")[0] for record in batch}
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    first, second = (_apply_what_fits(connection, attempt, half) for half in halves)
    return first | second


def _long_over(connection: sa.Connection, attempts: set[str]) -> set[str]:
    before = time.time() - _STRAGGLING_SECONDS
    return set(connection.scalars(_ENDED, {"attempts": [*attempts], "before": before}))
