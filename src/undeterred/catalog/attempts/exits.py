"""Complete the trials that finished while no supervisor could take note of it."""

import time
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.entities import experiments
from undeterred.catalog.rows import State
from undeterred.journal.records import SYSTEM, Outcome

_NOTICE = "The trial finished while its supervisor was away, so its last output may be missing."
_LOST = (
    sa.select(
        *t.attempts.c["id", "trial_id", "number", "resumed_step", "exits"], t.trials.c.stop_step
    )
    .join_from(t.attempts, t.trials)
    .where(
        t.trials.c.experiment_id == sa.bindparam("experiment"),
        t.attempts.c.outcome == Outcome.LOST,
        t.attempts.c.exits.is_not(None),
        # An error is the trial's own, or its supervisor's reason to distrust the exit.
        t.attempts.c.error.is_(None),
        ~t.attempts.c.revoked,
    )
)


def complete_finished(connection: sa.Connection, experiment_id: int) -> None:
    """Correct the attempts that were closed as lost, though all their nodes saw them end well."""
    for attempt in connection.execute(_LOST, {"experiment": experiment_id}).all():
        if None in attempt.exits:
            continue
        was_told = Outcome.PREEMPTED in attempt.exits
        if was_told and not _has_reached(connection, attempt):
            continue  # It left for a pause.
        outcome = Outcome.PREEMPTED if was_told else Outcome.COMPLETED
        connection.execute(t.attempts.update().filter_by(id=attempt.id).values(outcome=outcome))
        changes = experiments.state_change(State.COMPLETED) | (
            {} if was_told else {"progress": 1.0}
        )
        connection.execute(t.trials.update().filter_by(id=attempt.trial_id).values(changes))
        line = {"trial_id": attempt.trial_id, "attempt": attempt.number, "stream": "stderr"}
        connection.execute(t.logs.insert(), {**line, "time": time.time(), "text": _NOTICE})


def _has_reached(connection: sa.Connection, attempt: Any) -> bool:
    """Whether a searcher stopped the trial, and this attempt came as far as that step."""
    if attempt.stop_step is None:
        return False
    furthest = sa.select(sa.func.max(t.chunks.c.max_step)).join(t.series)
    own = (t.chunks.c.attempt_id == attempt.id, t.series.c.group != SYSTEM)
    steps = (connection.scalar(furthest.where(*own)), attempt.resumed_step)
    return bool(max(step or 0 for step in steps) >= attempt.stop_step)
