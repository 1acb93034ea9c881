"""Open the catalog, migrate it, and run transactions on it."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from undeterred.errors import StorageError
from undeterred.store import schema
from undeterred.store.disk import DiskFull, writing_to

_LOCK_WAIT_SECONDS = 120


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._pid = os.getpid()
        self._write_turn = threading.Lock()
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            # Transactions are begun by hand: the driver would begin them late, or not at all.
            connect_args={"timeout": _LOCK_WAIT_SECONDS, "isolation_level": None},
            max_overflow=-1,  # A server's threads may all be reading at once.
        )
        sa.event.listen(self._engine, "connect", _configure)
        if self._revision() != schema.REVISION:
            self._migrate()

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """A consistent view, which neither waits for a writer nor holds one up."""
        return self._transaction("BEGIN")

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Takes the write lock at once: upgrading a read lock fails instead of waiting."""
        self._leave_parents_state()
        # SQLite waits by sleeping for up to 100 ms at a time, which leaves its lock idle and
        # starves some who want it. So the threads of one process queue here.
        turn = self._write_turn
        if not turn.acquire(timeout=_LOCK_WAIT_SECONDS):
            raise StorageError(f"Cannot use the catalog {self._path}: database is locked.")
        try:
            with self._transaction("BEGIN IMMEDIATE") as connection:
                yield connection
        finally:
            turn.release()

    def disconnect(self) -> None:
        """Close idle connections. The next transaction opens a new one."""
        self._engine.dispose()

    def _leave_parents_state(self) -> None:
        if os.getpid() != self._pid:
            self._engine.dispose(close=False)
            self._write_turn = threading.Lock()
            self._pid = os.getpid()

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
            if "disk is full" in str(error.orig) or os.statvfs(self._path.parent).f_bavail < 8:
                raise DiskFull(self._path.parent) from error
            raise StorageError(f"Cannot use the catalog {self._path}: {error.orig}.") from error

    def _revision(self) -> str | None:
        if not self._path.exists():
            return None
        with self.reading() as connection:
            if not sa.inspect(connection).has_table("alembic_version"):
                return None
            query = "SELECT version_num FROM alembic_version"
            return connection.exec_driver_sql(query).scalar()

    def _migrate(self) -> None:
        import filelock

        with writing_to(self._path.parent), filelock.FileLock(f"{self._path}.lock"):
            revision = self._revision()
            if (revision or "") > schema.REVISION:
                raise StorageError(
                    f"The store {self._path.parent} was written by a newer Undeterred. "
                    "Upgrade to open it."
                )
            with self._transaction(None) as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            with self.writing() as connection:
                if revision is None:
                    _create(connection)
                elif revision != schema.REVISION:
                    upgrade(connection)


def _create(connection: sa.Connection) -> None:
    """A new catalog has nothing to migrate, and Alembic takes a quarter of a second to import."""
    schema.tables.create_all(connection)
    connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)")
    connection.execute(sa.text("INSERT INTO alembic_version VALUES (:at)"), {"at": schema.REVISION})


def upgrade(connection: sa.Connection) -> None:
    import alembic.command
    import alembic.config

    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", "undeterred.store:migrations")
    alembic.command.upgrade(config, "head")


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA foreign_keys = ON")
    # A journal is deleted once its records are committed, so a commit must survive a power cut.
    connection.execute("PRAGMA synchronous = FULL")
