"""Connect to the server that UNDETERRED_DATABASE names. No message repeats the setting."""

import os
import re
import weakref
from typing import Any

import psycopg
from psycopg import conninfo, pq

from undeterred.catalog.database.postgres import dialect
from undeterred.errors import CatalogUnreachable, StorageError, UndeterredError

# With any other @, part of the password would be taken for the host or the database, and shown.
_URL = re.compile(r"postgres(ql)?://([^@/]*@)?[^@]*")
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 5,
    "fallback_application_name": "undeterred",
    # A host that has gone silent is noticed in a minute, and not in hours.
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,
}
_SESSION = """
    SET lock_timeout = '{lock_seconds}s';
    -- Compiling our many small subqueries takes far longer than running them.
    SET jit = off;
    -- A journal is deleted once its records are committed, so a commit must survive a crash.
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
# An error while connecting has no code to go by.
_IS_CROWDED = re.compile(r"too many (clients|connections)|connection slots")

_connections: "weakref.WeakSet[psycopg.Connection[Any]]" = weakref.WeakSet()


class Server:
    """The connection settings of a PostgreSQL server."""

    def __init__(self, url: str, lock_seconds: int) -> None:
        settings = _parsed(url)
        self._conninfo = conninfo.make_conninfo(**_DEFAULTS | settings, client_encoding="UTF8")
        self._session = _SESSION.format(lock_seconds=lock_seconds).encode()
        place = ":".join(str(settings[key]) for key in ("host", "port") if key in settings)
        self.name = f"postgresql://{place}/{settings.get('dbname', '')}"

    def connect(self) -> psycopg.Connection[Any]:
        """Connect. Transactions are begun by hand, as each kind has its own isolation level."""
        connection = self._admitted()
        _connections.add(connection)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise StorageError(f"The catalog {self.name} must have encoding UTF8, not {encoding}.")
        dialect.adapt(connection)
        connection.execute(self._session)
        return connection

    def _admitted(self, *, is_known_to_be_up: bool = False) -> psycopg.Connection[Any]:
        """Tell an outage, which passes, from a refusal such as a wrong password."""
        try:
            return psycopg.connect(self._conninfo, autocommit=True)
        except psycopg.Error as error:
            reason = reason_for(error)
            is_silent = isinstance(error, psycopg.errors.ConnectionTimeout)
        if is_silent or _IS_CROWDED.search(reason) or not self._is_up():
            raise CatalogUnreachable(f"Cannot reach the catalog {self.name}: {reason}.")
        if is_known_to_be_up:
            raise StorageError(f"Cannot use the catalog {self.name}: {reason}.")
        return self._admitted(is_known_to_be_up=True)  # It may have come up only just now.

    def _is_up(self) -> bool:
        return pq.PGconn.ping(self._conninfo.encode()) in (pq.Ping.OK, pq.Ping.NO_ATTEMPT)


def reason_for(error: BaseException) -> str:
    line = str(error).partition("\n")[0]
    return line.rpartition(" failed: ")[2].removeprefix("FATAL:").strip(" .")


def _parsed(url: str) -> dict[str, Any]:
    try:
        settings = conninfo.conninfo_to_dict(url) if _URL.fullmatch(url) else None
    except (psycopg.Error, UnicodeError):
        settings = None
    if settings is None:  # Raised out here, as the error above quotes the URL.
        raise UndeterredError(
            "UNDETERRED_DATABASE must be a URL such as postgresql://user:password@host:5432/name, "
            "with any @, / or % in the password written as %40, %2F or %25."
        )
    settings.pop("client_encoding", None)
    return settings


def _let_go_in_child() -> None:
    """A child's copy of a socket would keep a killed parent's transaction open, and its lock."""
    for connection in list(_connections):
        if not connection.closed:
            nothing = os.open(os.devnull, os.O_RDONLY)
            os.dup2(nothing, connection.fileno(), inheritable=False)
            os.close(nothing)
    _connections.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
