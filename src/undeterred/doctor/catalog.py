"""Check the catalog's rows: broken references, damaged series, and runs that have died."""

import functools
from collections.abc import Iterable, Iterator

import msgspec
import sqlalchemy as sa

from undeterred.catalog import checks
from undeterred.catalog.database.base import Database
from undeterred.catalog.store import Store
from undeterred.doctor.findings import Finding, Progress
from undeterred.system.processes import Process


def broken_references(database: Database) -> list[Finding]:
    with database.reading() as connection:
        return [
            Finding(
                "catalog",
                f"The catalog's {table} refer to {target} that it does not have, in {count:,} of "
                "their rows.",
            )
            for table, target, count in checks.broken_references(connection)
        ]


def damaged_series(database: Database, progress: Progress) -> Iterator[Finding]:
    """Check a trial at a time, so that no view of the catalog is held for long."""
    with database.reading() as connection:
        trial_ids = checks.trial_ids(connection)
    for trial_id in progress(trial_ids, "Series"):
        with database.reading() as connection:
            damaged = checks.damaged_chunks(connection, trial_id)
        for row in damaged:
            yield Finding(
                "series",
                f"The points of {row.group}/{row.name} in trial {trial_id} are damaged, from "
                f"step {row.min_step} to {row.max_step}.",
            )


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
