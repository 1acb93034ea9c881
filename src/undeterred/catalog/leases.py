"""Until when a script counts as alive, where its process cannot be checked.

An attempt whose lease has lapsed is ended, but keeps the lease's expiry. That marks the ending
as a guess, which the script overturns by being heard from. A real ending clears the expiry.
"""

import time
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.rows import State
from undeterred.system.heartbeat import LEASE_SECONDS
from undeterred.system.processes import Process

IS_UNSETTLED = sa.exists().where(
    t.leases.c.attempt_id == t.attempts.c.id, t.leases.c.expires.is_not(None)
)


class Lease(msgspec.Struct, frozen=True):
    attempt_id: int
    expires: float | None
    server: Process | None

    def has_lapsed(self) -> bool:
        """Whether the lease has expired. It cannot while the server that renews it is down."""
        is_listened_for = self.server is None or self.server.runs_here()
        return self.expires is not None and self.expires < time.time() and is_listened_for


def grant(connection: sa.Connection, attempt_id: int, remote_user: str | None) -> None:
    row: dict[str, Any] = {"attempt_id": attempt_id, "expires": time.time() + LEASE_SECONDS}
    if remote_user is not None:
        row |= {"username": remote_user, "server": Process.current()}
    connection.execute(t.leases.insert(), row)


def renew(connection: sa.Connection, *among: sa.ColumnElement[bool]) -> None:
    unsettled = t.leases.update().where(t.leases.c.expires.is_not(None), *among)
    connection.execute(unsettled.values(expires=time.time() + LEASE_SECONDS))


def reopen(connection: sa.Connection, attempt: "sa.Row[Any]") -> None:
    """Make a script's attempt, which has ended, run again on a new lease."""
    held = t.leases.update().filter_by(attempt_id=attempt.id)
    if connection.execute(held.values(expires=time.time() + LEASE_SECONDS)).rowcount:
        own = t.attempts.update().filter_by(id=attempt.id)
        connection.execute(own.values(outcome=None, error=None, ended=None))
        for table, row in ((t.trials, attempt.trial_id), (t.experiments, attempt.experiment_id)):
            running = table.update().filter_by(id=row).values(state=State.RUNNING, ended=None)
            connection.execute(running)


def settle(connection: sa.Connection, *attempts: sa.ColumnElement[bool]) -> None:
    chosen = t.leases.c.attempt_id.in_(sa.select(t.attempts.c.id).where(*attempts))
    connection.execute(t.leases.update().where(chosen).values(expires=None))


def adopt(connection: sa.Connection) -> None:
    """Give every remote script a new lease, in which to find the server that has just started."""
    remote = t.leases.c.server.is_not(None), t.leases.c.expires.is_not(None)
    connection.execute(t.leases.update().where(*remote).values(server=Process.current()))
    renew(connection, *remote)
