"""The interface of the database that holds a catalog, and who may not open one."""

import abc
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from undeterred.catalog.database import outages
from undeterred.errors import InvalidExperimentException, StorageError
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.system.home import Home

_Result = TypeVar("_Result")

LOCK_WAIT_SECONDS = 120


def home_of(connection: sa.Connection) -> Home:
    """Return the folder of the store whose catalog this is a connection to."""
    home: Home = connection.get_execution_options()["home"]
    return home


class Database(abc.ABC):
    """Runs transactions on a catalog.

    A transaction that an outage cuts raises `CatalogUnreachable`, and is as safe as one that a
    crash cuts: it is stored whole or not at all.
    """

    is_read_only = False

    def __init__(self, name: str, engine: sa.Engine, home: Home) -> None:
        engine.update_execution_options(home=home)
        self.name = name
        # Whether a transaction waits to begin during an outage, and what may end that wait early.
        self.retries_outages = False
        self.keep_waiting: Callable[[], bool] = lambda: True
        self._engine = engine
        self._pid = os.getpid()
        self._write_lock = threading.Lock()

    @abc.abstractmethod
    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """Begin a consistent read, which neither waits for a writer nor holds one up."""

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """Begin a write transaction. There is one at a time, among all processes."""
        self._leave_parents_state()
        # SQLite waits by sleeping for up to 100 ms at a time, which leaves its lock idle, and in
        # PostgreSQL each who waits takes a connection. So the threads of one process queue here.
        lock = self._write_lock
        if not lock.acquire(timeout=LOCK_WAIT_SECONDS):
            raise StorageError(f"Cannot use the catalog {self.name}: database is locked.")
        try:
            with self._locked() as connection:
                yield connection
        finally:
            lock.release()

    def housekeeping(self) -> contextlib.AbstractContextManager[None]:
        """Mark a block's writes as a reader's, which a read-only store takes but drops."""
        return contextlib.nullcontext()

    def with_retries(self, call: Callable[..., _Result], *arguments: object) -> _Result:
        """Make a call, and retry it through an outage if retries are on. It must be idempotent."""
        if not (self.retries_outages or outages.is_retrying()):
            return call(*arguments)
        deadline = time.monotonic() + outages.TIMEOUT_SECONDS
        return outages.repeat(
            lambda: call(*arguments), lambda: time.monotonic() < deadline and self.keep_waiting()
        )

    def wait_until_reachable(self, keep_waiting: Callable[[], bool]) -> None:
        """Raise `CatalogUnreachable` if `keep_waiting` says no before the catalog is back."""
        outages.repeat(self._probe, keep_waiting)

    def disconnect(self) -> None:
        """Close idle connections. The next transaction opens a new one."""
        self._leave_parents_state()
        self._engine.dispose()

    @abc.abstractmethod
    def _locked(self) -> contextlib.AbstractContextManager[sa.Connection]:
        """A transaction that holds the lock which all processes share."""

    def _probe(self) -> None:
        with self.reading():
            pass

    def _leave_parents_state(self) -> None:
        if os.getpid() != self._pid:
            self._engine.dispose(close=False)
            self._write_lock = threading.Lock()
            self._pid = os.getpid()


def refuse_catalog_on_a_node(home: Home) -> None:
    """Refuse SQLite on a cluster's node: its locks hold within one host, so it would corrupt."""
    refuse_spool_as_store(home)
    if _placed_in(home):
        raise InvalidExperimentException(
            "A trial on a cluster's node cannot open the store, as its catalog is in SQLite. "
            "Use the trial's context, or keep the catalog in PostgreSQL (UNDETERRED_DATABASE)."
        )


def refuse_spool_as_store(home: Home) -> None:
    """Refuse a store on a node that shares no disk, where UNDETERRED_HOME is only a spool."""
    if (spec := _placed_in(home)) and spec.server:
        raise InvalidExperimentException(
            "A trial on a node that shares no disk with the store cannot open it. Use the trial's "
            "context, or reach a server by setting UNDETERRED_URL and UNDETERRED_TOKEN."
        )


def _placed_in(home: Home) -> AttemptSpec | None:
    spec = managed_spec()
    return spec if spec and spec.placement and Path(spec.home) == home.root else None
