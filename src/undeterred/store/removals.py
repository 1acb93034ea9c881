"""Remove files that the catalog has let go of, even if the process that began it dies.

A removal is written down in the transaction that drops the catalog's claim on the files, and is
struck off only once they are gone.
"""

import contextlib
import logging
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import sqlalchemy as sa

from undeterred.store import schema as t
from undeterred.store.database import Database
from undeterred.store.home import Home
from undeterred.store.liveness import Process

logger = logging.getLogger(__name__)


class Removals:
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
            pending = connection.execute(t.removals.select()).all()
        done = []
        for removal in pending:
            process = msgspec.convert(removal.process, Process)
            if process == Process.current() or not process.may_be_alive():
                path = self._home.locate(removal.location)
                try:
                    _remove(path)
                except OSError as error:
                    logger.warning("Cannot remove %s, so remove it by hand: %s", path, error)
                done.append({"done": removal.id})
        if done:
            with self._database.writing() as connection:
                strike_off = t.removals.delete().where(t.removals.c.id == sa.bindparam("done"))
                connection.execute(strike_off, done)


def schedule_locations(connection: sa.Connection, locations: Iterable[str]) -> None:
    """The files go at the next `carry_out`. Relative locations lie inside the store."""
    process = Process.current()
    if rows := [{"location": location, "process": process} for location in locations]:
        connection.execute(t.removals.insert(), rows)


def _remove(path: Path) -> None:
    """Unlike `shutil.rmtree`, this gets past read-only folders and another process's removal."""
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()  # A link goes, and never what it points to.
            return
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            path.chmod(stat.S_IRWXU)
        for entry in list(path.iterdir()):
            _remove(entry)
        path.rmdir()
