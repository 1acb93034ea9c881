"""Run transactions on a catalog in SQLite, the file `catalog.db` in the store's folder."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema
from undeterred.catalog.database import migrating
from undeterred.catalog.database.base import LOCK_WAIT_SECONDS, Database
from undeterred.catalog.database.pairing import Pairing, WrongCatalog
from undeterred.errors import StorageError
from undeterred.system import permissions
from undeterred.system.disk import DiskFull
from undeterred.system.home import Home


class SqliteDatabase(Database):
    def __init__(self, home: Home, copy: Home | None = None) -> None:
        """`copy` is a folder with a copy of the catalog, to be used in its place."""
        self._home = copy or home
        engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(self._home.catalog)),
            # Transactions are begun by hand: the driver would begin them late, or not at all.
            connect_args={"timeout": LOCK_WAIT_SECONDS, "isolation_level": None},
            max_overflow=-1,  # A server's threads may all be reading at once.
        )
        sa.event.listen(engine, "connect", _configure)
        super().__init__(str(home.catalog), engine, home)
        if pairing := Pairing.of(home):
            raise WrongCatalog(
                f"The store {home.root} has its catalog in {pairing.database}. "
                "Set UNDETERRED_DATABASE to that database's URL."
            )
        if not self._is_up_to_date():
            with migrating.alone_in(self._home):
                permissions.make_file(self._home.catalog)  # Its WAL takes the same mode.
                with self._transaction(None) as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                with self.writing() as connection:
                    migrating.bring_up_to_date(connection, home)

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction("BEGIN")

    def _locked(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """Takes the write lock at once: upgrading a read lock fails instead of waiting."""
        return self._transaction("BEGIN IMMEDIATE")

    @contextlib.contextmanager
    def _transaction(self, begin: str | None) -> Iterator[sa.Connection]:
        self._leave_parents_state()
        try:
            with self._engine.begin() as connection:
                if begin:
                    connection.exec_driver_sql(begin)
                yield connection
        except sa.exc.DatabaseError as error:
            if type(error.orig) not in (sqlite3.OperationalError, sqlite3.DatabaseError):
                raise
            # With no room for its shared-memory file, SQLite says only "disk I/O error".
            if "disk is full" in str(error.orig) or os.statvfs(self._home.root).f_bavail < 8:
                raise DiskFull(self._home.root) from error
            raise StorageError(f"Cannot use the catalog {self.name}: {error.orig}.") from error

    def _is_up_to_date(self) -> bool:
        if not self._home.catalog.exists():
            return False
        with self.reading() as connection:
            return migrating.revision_of(connection) == schema.REVISION


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    # A journal is deleted once its records are committed, so a commit must survive a power cut.
    connection.execute("PRAGMA synchronous = FULL")
