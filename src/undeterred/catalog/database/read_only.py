"""Read a store that cannot be written to, through a private copy of its catalog.

SQLite cannot open a catalog in WAL mode without writing beside it, and a reader has writes of its
own to make: it migrates the catalog, ingests journals, and keeps a server's sessions.
"""

import contextlib
import contextvars
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.database.sqlite import SqliteDatabase
from undeterred.errors import StorageError
from undeterred.system.disk import ScratchFolder
from undeterred.system.home import Home

_is_housekeeping = contextvars.ContextVar("is_housekeeping", default=False)


def is_read_only(home: Home) -> bool:
    paths = (home.root, home.catalog)
    return home.catalog.exists() and not all(os.access(path, os.W_OK) for path in paths)


class ReadOnlyDatabase(Database):
    """A private copy of a catalog, which takes only housekeeping and follows the original."""

    is_read_only = True

    def __init__(self, home: Home) -> None:
        self._home = home
        self._copying = threading.Lock()
        self._version = self._version_now()
        self._folder, self._copy = self._new_copy()
        super().__init__(str(home.catalog), sa.create_engine("sqlite://"), home)

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._copy.reading()

    def disconnect(self) -> None:
        self._copy.disconnect()

    @contextlib.contextmanager
    def housekeeping(self) -> Iterator[None]:
        token = _is_housekeeping.set(True)
        try:
            yield
        finally:
            _is_housekeeping.reset(token)

    def catch_up(self) -> None:
        """Follow a store that its owner still writes to. The server's own tokens are kept."""
        with self._copying:
            if (version := self._version_now()) == self._version:
                return
            folder, copy = self._new_copy()
            with self._copy.writing() as old, copy.writing() as new:
                new.execute(t.users.delete())
                for table in (t.users, t.tokens):
                    for row in old.execute(table.select().order_by(table.c.id)).mappings():
                        new.execute(table.insert(), dict(row))
            # Other threads may still be reading the last one.
            self._last_folder = self._folder
            self._folder, self._copy, self._version = folder, copy, version

    def _locked(self) -> contextlib.AbstractContextManager[sa.Connection]:
        if not _is_housekeeping.get():
            raise StorageError(
                f"The store {self._home.root} is read-only. To change it, get permission to write "
                "there, or set UNDETERRED_HOME to a copy."
            )
        return self._copy.writing()

    def _version_now(self) -> list[tuple[int, int]]:
        version = []
        for suffix in ("", "-wal"):
            with contextlib.suppress(FileNotFoundError):
                status = Path(f"{self._home.catalog}{suffix}").stat()
                version.append((status.st_size, status.st_mtime_ns))
        return version

    def _new_copy(self) -> tuple[ScratchFolder, SqliteDatabase]:
        folder = ScratchFolder("undeterred-catalog-")
        copy = Home(folder.path)
        try:
            while not self._copy_to(copy.catalog):
                pass
        except (OSError, sqlite3.Error) as error:
            raise StorageError(f"Cannot read the catalog {self._home.catalog}: {error}.") from None
        return folder, SqliteDatabase(self._home, copy)

    def _copy_to(self, target: Path) -> bool:
        """Return whether the copy is consistent, which it may not be if a writer came meanwhile."""
        source, version = self._home.catalog, self._version_now()
        Path(f"{target}-wal").unlink(missing_ok=True)
        target.unlink(missing_ok=True)
        if Path(f"{source}-shm").exists():  # It may be in use, so SQLite's locks are needed.
            with (
                contextlib.suppress(sqlite3.OperationalError),
                contextlib.closing(sqlite3.connect(f"{source.as_uri()}?mode=ro", uri=True)) as live,
                contextlib.closing(sqlite3.connect(target)) as copy,
            ):
                live.backup(copy)
                return True
        shutil.copyfile(source, target)
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(f"{source}-wal", f"{target}-wal")
        return version == self._version_now()
