"""Find experiments that show as running, though nothing runs them."""

import functools
from collections.abc import Iterable, Iterator

import msgspec
import sqlalchemy as sa

from undeterred.catalog import checks
from undeterred.catalog.store import Store
from undeterred.doctor.findings import Finding
from undeterred.system.processes import Process


def abandoned(store: Store) -> Iterator[Finding]:
    def settle(outcome: str) -> str:
        store.attempts.release_abandoned()
        return outcome

    with store.database.reading() as connection:
        supervised = checks.supervisors(connection)
        attempts = checks.open_attempts(connection)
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
    """Return the trials with an attempt that is not known to have died."""
    return {
        attempt.trial_id
        for attempt in checks.open_attempts(connection)
        if attempt.server or not _have_died(filter(None, [attempt.supervisor, *attempt.processes]))
    }


def _have_died(processes: Iterable[object]) -> bool:
    return not any(msgspec.convert(process, Process).may_be_alive() for process in processes)
