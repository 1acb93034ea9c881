"""Remove files that the catalog has let go of, even if the process that began it dies.

A removal is written down in the transaction that drops the catalog's claim on the files, and is
struck off only once they are gone. So one that a bucket fails is tried again later.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.errors import StorageError
from undeterred.journal.records import ArtifactKind
from undeterred.storage import locations
from undeterred.system.home import Home
from undeterred.system.processes import Process

logger = logging.getLogger(__name__)

_PENDING = t.removals.select()


class Removals:
    """Schedules removals of files in a transaction, and carries them out after it."""

    def __init__(self, home: Home, database: Database) -> None:
        self._home = home
        self._database = database

    @contextlib.contextmanager
    def after_commit(self) -> Iterator[sa.Connection]:
        """A write transaction, after which the files that it scheduled are removed."""
        with self._database.writing() as connection:
            yield connection
        self.carry_out()

    def schedule(self, connection: sa.Connection, paths: Iterable[Path]) -> None:
        root = self._home.root
        inside = (path.relative_to(root) if path.is_relative_to(root) else path for path in paths)
        schedule_locations(connection, map(str, inside))

    def carry_out(self) -> None:
        """Finish this process's removals, and those that a dead one left."""
        with self._database.reading() as connection:
            pending = connection.execute(_PENDING).all()
        done = []
        for removal in pending:
            process = msgspec.convert(removal.process, Process)
            is_ours = process == Process.current() or not process.may_be_alive()
            if is_ours and self._remove(removal.location):
                done.append({"done": removal.id})
        if done:
            with self._database.writing() as connection:
                strike_off = t.removals.delete().where(t.removals.c.id == sa.bindparam("done"))
                connection.execute(strike_off, done)

    def _remove(self, location: str) -> bool:
        backend = locations.backend(self._home, location)
        if not backend.is_worth_trying():
            return False
        try:
            backend.remove()
        except StorageError as error:
            logger.warning("%s Its removal will be tried again later.", error)
            return False
        return True


def schedule_locations(connection: sa.Connection, unwanted: Iterable[str]) -> None:
    """Schedule files for the next `carry_out`. Relative locations lie inside the store."""
    process = Process.current()
    if rows := [{"location": location, "process": process} for location in unwanted]:
        connection.execute(t.removals.insert(), rows)


def discard_artifacts(connection: sa.Connection, *among: sa.ColumnElement[bool]) -> None:
    """Drop artifacts, and schedule the removal of the files that are the store's own."""
    c = t.artifacts.c
    dropped = connection.execute(t.artifacts.delete().where(*among).returning(c.kind, c.location))
    owned = [row.location for row in dropped if row.kind != ArtifactKind.REFERENCE]
    schedule_locations(connection, owned)
