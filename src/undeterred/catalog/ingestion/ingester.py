"""Move journal files into the catalog, and delete those that are done with."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.ingestion import apply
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
# A process on another host cannot be checked. But a supervised one has surely gone this long after
# its attempt ended, since a node ends its trials when it loses touch with their supervisor.
_STRAGGLING_SECONDS = 900
_MALFORMED = (
    *(msgspec.MsgspecError, sa.exc.StatementError),
    *(ValueError, TypeError, OverflowError, RecursionError),
)
_REFUSED_ROW = (sa.exc.IntegrityError, sa.exc.DataError)


class Ingester:
    """Any number of processes may ingest at once: each writer's position moves in the same
    transaction as its records, so no record is applied twice."""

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

    def _delete(self, files: Sequence[JournalFile]) -> None:
        """What only a copy of the catalog has taken must stay for the original."""
        if not self._database.is_read_only and os.access(self._folder, os.W_OK):
            for file in files:
                file.path.unlink(missing_ok=True)

    def _survey(self, files: Sequence[JournalFile], over: Collection[str]) -> dict[str, Backlog]:
        return Backlog.survey(
            self._folder, files, lambda file: file.writer_has_gone(if_unknown=file.attempt in over)
        )


def position_of(connection: sa.Connection, writer: str) -> int | None:
    """How far a writer's stream has been ingested, if at all."""
    return positions_of(connection, [writer]).get(writer)


def positions_of(connection: sa.Connection, writers: Sequence[str]) -> dict[str, int]:
    found = (connection.execute(_POSITIONS, {"writers": some}) for some in batches(writers))
    return {row.uuid: row.position for rows in found for row in rows}


def take(
    connection: sa.Connection, attempt: "sa.Row[Any]", writer: str, stretch: RecordBatch
) -> None:
    """Apply the records that follow a writer's position, and move it past them."""
    apply.apply(connection, attempt, stretch.records)
    move(connection, attempt, {writer: stretch.end})


def move(connection: sa.Connection, attempt: "sa.Row[Any]", ends: Mapping[str, int]) -> None:
    """Set writers' positions, in the transaction that applies their records."""
    for writer, position in ends.items():
        if not connection.execute(_MOVE, {"writer": writer, "position": position}).rowcount:
            row = {"uuid": writer, "attempt_id": attempt.id, "position": position}
            connection.execute(t.writers.insert(), row)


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
    stretches = {part.writer: RecordBatch.of(part.data, part.start) for part in slices}
    unfit = _apply_what_fits(connection, attempt, in_order([*stretches.values()]))
    ends = {writer: stretch.end for writer, stretch in stretches.items()}
    move(connection, attempt, ends)
    for part, stretch in zip(slices, stretches.values(), strict=True):
        reasons = (unfit.get(id(record)) for record in (stretch.records if unfit else ()))
        if reason := next(filter(None, reasons), stretch.malformed):
            backlog.file_of(part).keep_as_damaged(f"a malformed record was left out ({reason})")
    return not backlog.is_read(positions | ends), backlog.spent(positions | ends)


def _apply_what_fits(
    connection: sa.Connection, attempt: "sa.Row[Any]", batch: list[Record]
) -> dict[int, str]:
    """Every reader ingests first, so one record that raised would close the store to all.

    It is found by halving, and left out. Returns what was wrong with each, by its `id`.
    """
    try:
        with connection.begin_nested():
            apply.apply(connection, attempt, batch)
        return {}
    except _MALFORMED as error:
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
