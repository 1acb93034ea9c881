"""Find experiments that show as running, though nothing runs them."""

import functools
from collections.abc import Iterable, Iterator

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.rows import State
from undeterred.catalog.store import Store
from undeterred.doctor.findings import Finding
from undeterred.system.processes import Process

_OPEN = (
    sa.select(
        *t.attempts.c["trial_id", "processes"],
        *t.experiments.c["managed", "supervisor"],
        t.leases.c.server,
    )
    .select_from(t.attempts.join(t.trials).join(t.experiments).outerjoin(t.leases))
    .where(t.attempts.c.ended.is_(None))
    .order_by(t.attempts.c.trial_id)
)
_SUPERVISED = sa.select(*t.experiments.c["id", "supervisor"]).filter_by(
    state=State.RUNNING, managed=True
)


def abandoned(store: Store) -> Iterator[Finding]:
    def settle(outcome: str) -> str:
        store.attempts.release_abandoned()
        return outcome

    with store.database.reading() as connection:
        supervised = connection.execute(_SUPERVISED.order_by("id")).all()
        attempts = connection.execute(_OPEN).all()
    for experiment_id, supervisor in supervised:
        if _have_died([supervisor]):
            outcome = f"It is paused. To carry on: undeterred resume {experiment_id}"
            message = f"Experiment {experiment_id} shows as running, but its supervisor has died."
            yield Finding("dead", message, functools.partial(settle, outcome))
    for attempt in attempts:
        if not (attempt.managed or attempt.server) and _have_died(attempt.processes):
            message = f"Trial {attempt.trial_id} shows as running, but its script has died."
            yield Finding("dead", message, functools.partial(settle, "It has been ended."))


def live_trials(connection: sa.Connection) -> set[int]:
    """Those that have an attempt which is not known to have died."""
    return {
        attempt.trial_id
        for attempt in connection.execute(_OPEN)
        if attempt.server or not _have_died(filter(None, [attempt.supervisor, *attempt.processes]))
    }


def _have_died(processes: Iterable[object]) -> bool:
    return not any(msgspec.convert(process, Process).may_be_alive() for process in processes)
