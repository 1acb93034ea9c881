"""Run transactions on a catalog in PostgreSQL, one writer at a time as in SQLite."""

import contextlib
from collections.abc import Callable, Iterator

import psycopg
import sqlalchemy as sa

from undeterred.catalog import schema
from undeterred.catalog.database import migrating
from undeterred.catalog.database.base import LOCK_WAIT_SECONDS, Database, refuse_spool_as_store
from undeterred.catalog.database.pairing import Pairing
from undeterred.catalog.database.postgres import dialect, owner
from undeterred.catalog.database.postgres.server import Server, reason_for
from undeterred.errors import CatalogUnreachable, StorageError, UndeterredError
from undeterred.system.disk import DiskFull
from undeterred.system.home import Home

_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# At a stricter level its view would be taken before it had the lock. The lock also makes ids grow
# in the order of their commits, on which whoever follows reports or logs depends.
_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(hashtext('undeterred'))"
)
_WHOSE = sa.select(owner.table.c.uuid)


class PostgresDatabase(Database):
    def __init__(self, home: Home, url: str, add_defaults: Callable[[sa.Connection], None]) -> None:
        """`add_defaults` inserts the rows that every catalog begins with."""
        refuse_spool_as_store(home)
        self._home = home
        self._add_defaults = add_defaults
        self._server = Server(url, LOCK_WAIT_SECONDS)
        engine = sa.create_engine(
            dialect.URL, creator=self._server.connect, max_overflow=-1, use_native_hstore=False
        )
        super().__init__(self._server.name, engine, home)
        # A server that has never answered for this folder is more likely misspelt than down.
        is_known = Pairing.of(home) is not None
        self._pairing = self.with_retries(self._open) if is_known else self._open()

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction_with_retries(_READ)

    def _locked(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction_with_retries(_WRITE)

    def _probe(self) -> None:
        with self._transaction(_READ):
            pass

    @contextlib.contextmanager
    def _transaction_with_retries(self, begin: str) -> Iterator[sa.Connection]:
        with contextlib.ExitStack() as stack:
            yield self.with_retries(lambda: stack.enter_context(self._on_our_catalog(begin)))

    @contextlib.contextmanager
    def _on_our_catalog(self, begin: str) -> Iterator[sa.Connection]:
        """After an outage the same address may lead to another database."""
        with self._transaction(begin) as connection:
            try:
                is_ours = connection.scalar(_WHOSE) == self._pairing.uuid
            except sa.exc.ProgrammingError as error:
                if not isinstance(error.orig, psycopg.errors.UndefinedTable):
                    raise
                is_ours = False
            if not is_ours:
                raise owner.not_ours(self._home, self._pairing, self.name)
            yield connection

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        self._leave_parents_state()
        is_in_doubt = False
        try:
            with self._begun(begin) as connection:
                yield connection
                is_in_doubt = begin == _WRITE
                connection.commit()
        except sa.exc.DBAPIError as error:
            if clearer := self._explained(error, is_in_doubt):
                raise clearer from error
            raise

    def _begun(self, begin: str, *, is_fresh: bool = False) -> sa.Connection:
        connection = self._engine.connect()
        try:
            connection.exec_driver_sql(begin)
        except BaseException as error:
            connection.close()
            # One that lay idle through a restart. SQLAlchemy has now dropped all of its age.
            is_stale = isinstance(error, sa.exc.DBAPIError) and error.connection_invalidated
            if is_stale and not is_fresh:
                return self._begun(begin, is_fresh=True)
            raise
        return connection

    def _explained(self, error: sa.exc.DBAPIError, is_in_doubt: bool) -> UndeterredError | None:
        """None for a mistake in a query."""
        cause, errors = error.orig, psycopg.errors
        reason = reason_for(cause or error)
        is_cut = isinstance(cause, psycopg.OperationalError) and (
            cause.sqlstate is None or cause.sqlstate.startswith(("08", "57P"))
        )
        if error.connection_invalidated or is_cut:
            doubt = " The last change is stored either whole or not at all." * is_in_doubt
            return CatalogUnreachable(f"Cannot reach the catalog {self.name}: {reason}.{doubt}")
        if isinstance(cause, errors.DiskFull):
            return DiskFull(self.name)
        if isinstance(cause, errors.ProgramLimitExceeded):
            return UndeterredError(f"A name or value is too long for PostgreSQL: {reason}.")
        refusals = (errors.InsufficientPrivilege, errors.InvalidSchemaName)
        if isinstance(cause, (psycopg.OperationalError, psycopg.InternalError, *refusals)):
            return StorageError(f"Cannot use the catalog {self.name}: {reason}.")
        return None

    def _open(self) -> Pairing:
        if pairing := Pairing.of(self._home):
            with self._transaction(_READ) as connection:
                is_ours = owner.is_settled(connection, self._home, pairing)
                if is_ours and migrating.revision_of(connection) == schema.REVISION:
                    return pairing
        with migrating.alone_in(self._home):
            with self._transaction(_WRITE) as connection:
                uuid = owner.claim(connection, self._home, self.name)
                migrating.bring_up_to_date(connection, self._home)
                # Their ids must be 1, and a sequence does not take back what a rollback drew.
                self._add_defaults(connection)
            if not (pairing := Pairing.of(self._home)):
                pairing = Pairing(uuid, self.name)
                pairing.save(self._home)
            return pairing
