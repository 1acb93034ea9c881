"""Move journal files into the catalog, and delete those that are done with."""

import contextlib
import logging
from collections.abc import Iterator

import sqlalchemy as sa

from undeterred.store import ingest
from undeterred.store import schema as t
from undeterred.store.database import Database
from undeterred.store.home import Home
from undeterred.store.journal import JournalFile
from undeterred.store.records import Closed

logger = logging.getLogger(__name__)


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
        chosen = []
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                end = file.start + file.path.stat().st_size
                if end != positions.get(file.writer, 0) or _writer_has_gone(file):
                    chosen.append(file)
        return chosen

    @contextlib.contextmanager
    def _transaction(self, files: list[JournalFile]) -> Iterator[sa.Connection]:
        with self._database.writing() as connection:
            finished = [file for file in files if _ingest_file(connection, file)]
            yield connection
        for file in finished:
            file.path.unlink(missing_ok=True)


def _writer_has_gone(file: JournalFile) -> bool:
    process = file.writer_process()
    return process is not None and not process.may_be_alive()


def _ingest_file(connection: sa.Connection, file: JournalFile) -> bool:
    """Return whether the file can be deleted once the transaction commits."""
    attempt = ingest.find_attempt(connection, file.attempt)
    if attempt is None:
        return True  # Its experiment was deleted.
    writer = t.writers.c.uuid == file.writer
    position = connection.scalar(sa.select(t.writers.c.position).where(writer))
    try:
        # Asked before reading: a writer that dies in between may have appended more.
        gone = _writer_has_gone(file)
        if (position or 0) < file.start and _has_predecessor(file):
            return False
        stretch = file.read(position or 0)
    except FileNotFoundError:
        return False  # Another process got there first.

    if stretch.records:
        ingest.apply(connection, attempt, stretch.records)
        if position is None:
            connection.execute(
                t.writers.insert(),
                {"uuid": file.writer, "attempt_id": attempt.id, "position": stretch.end},
            )
        else:
            connection.execute(t.writers.update().where(writer).values(position=stretch.end))
    if stretch.damaged and gone:
        kept = file.path.with_suffix(".damaged")
        logger.warning("A journal is damaged, and its later records were not read: %s", kept)
        kept.hardlink_to(file.path)
    return gone or (bool(stretch.records) and isinstance(stretch.records[-1], Closed))


def _has_predecessor(file: JournalFile) -> bool:
    """Whether records before this file's are still to come, as opposed to lost for good."""
    siblings = JournalFile.all_in(file.path.parent, file.attempt)
    return any(other.writer == file.writer and other.start < file.start for other in siblings)
