"""Move journal files into the catalog, and delete those that are done with."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.store import schema as t
from undeterred.store.engine.database import Database
from undeterred.store.home import Home
from undeterred.store.intake import ingest
from undeterred.store.intake.journal import JournalFile, Stretch
from undeterred.store.intake.records import Closed, Record

_OF_WRITER = t.writers.c.uuid == sa.bindparam("writer")
_POSITION = sa.select(t.writers.c.position).where(_OF_WRITER)
_MOVE = t.writers.update().where(_OF_WRITER)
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


class Inbox:
    """Any number of processes may ingest at once: each writer's position moves in the same
    transaction as its records, so no record is applied twice."""

    def __init__(self, home: Home, database: Database) -> None:
        self._folder = home.journals
        self._database = database

    def ingest(self) -> None:
        """Ingest everything written so far, by live processes and by dead ones."""
        files = JournalFile.all_in(self._folder)
        for file in self._needing_attention(files) if files else []:
            with self._transaction([file]):
                pass

    def after_ingesting(self, attempt: str) -> contextlib.AbstractContextManager[sa.Connection]:
        """A write transaction that begins by ingesting one attempt's journals."""
        return self._transaction(JournalFile.all_in(self._folder, attempt))

    def _needing_attention(self, files: list[JournalFile]) -> list[JournalFile]:
        """Checked without the write lock, so that reading an idle store takes none."""
        writers = t.writers.c.uuid.in_({file.writer for file in files})
        with self._database.reading() as connection:
            rows = connection.execute(t.writers.select().where(writers))
            positions = {row.uuid: row.position for row in rows}
            over = _long_over(connection, {file.attempt for file in files})
        chosen = []
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                has_news = file.end() != positions.get(file.writer, 0)
                if has_news or file.writer_has_gone(if_unknown=file.attempt in over):
                    chosen.append(file)
        return chosen

    @contextlib.contextmanager
    def _transaction(self, files: list[JournalFile]) -> Iterator[sa.Connection]:
        with self._database.writing() as connection:
            finished = [file for file in files if _ingest_file(connection, file)]
            yield connection
        for file in finished:
            file.path.unlink(missing_ok=True)


def position_of(connection: sa.Connection, writer: str) -> int | None:
    """How far a writer's stream has been ingested, if at all."""
    position: int | None = connection.scalar(_POSITION, {"writer": writer})
    return position


def take(connection: sa.Connection, attempt: "sa.Row[Any]", writer: str, stretch: Stretch) -> None:
    """Apply the records that follow a writer's position, and move it past them."""
    ingest.apply(connection, attempt, stretch.records)
    _move(connection, attempt, writer, stretch.end)


def _move(connection: sa.Connection, attempt: "sa.Row[Any]", writer: str, position: int) -> None:
    if not connection.execute(_MOVE, {"writer": writer, "position": position}).rowcount:
        row = {"uuid": writer, "attempt_id": attempt.id, "position": position}
        connection.execute(t.writers.insert(), row)


def _apply_what_fits(
    connection: sa.Connection, attempt: "sa.Row[Any]", batch: list[Record]
) -> str | None:
    """Every reader ingests first, so one record that raised would close the store to all.

    It is found by halving, and left out. Returns what was wrong with it.
    """
    try:
        with connection.begin_nested():
            ingest.apply(connection, attempt, batch)
        return None
    except _MALFORMED as error:
        cause = getattr(error, "orig", error)
        if isinstance(error, sa.exc.DBAPIError) and not isinstance(error, _REFUSED_ROW):
            raise  # The catalog is at fault, and the records must wait for it.
    if len(batch) <= 1:
        return str(cause).partition("\n")[0]
    halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
    first, second = (_apply_what_fits(connection, attempt, half) for half in halves)
    return first or second


def _ingest_file(connection: sa.Connection, file: JournalFile) -> bool:
    """Return whether the file can be deleted once the transaction commits."""
    attempt = ingest.find_attempt(connection, file.attempt)
    if attempt is None:
        return True  # Its experiment was deleted.
    position = position_of(connection, file.writer) or 0
    try:
        # Asked before reading: a writer that dies in between may have appended more.
        gone = file.writer_has_gone(if_unknown=bool(_long_over(connection, {file.attempt})))
        if position < file.start and _has_predecessor(file):
            return False
        stretch = file.read(position)
    except FileNotFoundError:
        return False  # Another process got there first.

    if stretch.end > max(position, file.start):
        unfit = _apply_what_fits(connection, attempt, stretch.records)
        _move(connection, attempt, file.writer, stretch.end)
        if reason := unfit or stretch.malformed:
            file.keep_as_damaged(f"a malformed record was left out ({reason})")
    if stretch.damaged and gone:
        file.keep_as_damaged()
    return gone or (bool(stretch.records) and isinstance(stretch.records[-1], Closed))


def _long_over(connection: sa.Connection, attempts: set[str]) -> set[str]:
    before = time.time() - _STRAGGLING_SECONDS
    return set(connection.scalars(_ENDED, {"attempts": [*attempts], "before": before}))


def _has_predecessor(file: JournalFile) -> bool:
    """Whether records before this file's are still to come, as opposed to lost for good."""
    siblings = JournalFile.all_in(file.path.parent, file.attempt)
    return any(other.writer == file.writer and other.start < file.start for other in siblings)
