"""Attempts of plain scripts, which have no supervisor to open and close them."""

import secrets
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from undeterred.store import catalog
from undeterred.store import schema as t
from undeterred.store.link import AttemptSpec
from undeterred.store.liveness import Process
from undeterred.store.records import Outcome
from undeterred.store.rows import State
from undeterred.store.store import Store

_STATES = {
    Outcome.COMPLETED: State.COMPLETED,
    Outcome.INVALID_HP: State.COMPLETED,
    Outcome.KILLED: State.CANCELED,
}


def begin(
    store: Store,
    config: Mapping[str, Any],
    hparams: Mapping[str, Any],
    *,
    snapshot: str | None = None,
    seed: int | None = None,
    external_experiment_id: str | None = None,
    external_trial_id: str | None = None,
) -> AttemptSpec:
    """Open an attempt for this process. An external id names what to join or continue."""
    store.refresh()
    with store.database.writing() as connection:
        experiment_id = _find(connection, t.experiments, external_experiment_id)
        if experiment_id is None:
            experiment_id = catalog.add_experiment(
                connection,
                config,
                managed=False,
                snapshot=snapshot,
                external_id=external_experiment_id,
            )
        siblings = t.trials.c.experiment_id == experiment_id
        trial_id = _find(connection, t.trials, external_trial_id, siblings)
        if trial_id is None:
            number = connection.execute(sa.select(sa.func.count()).where(siblings)).scalar_one()
            seed = secrets.randbits(31) if seed is None else seed
            trial_id = catalog.add_trial(
                connection, experiment_id, number, hparams, seed, external_id=external_trial_id
            )
    attempt = store.attempts.start(trial_id, script=Process.current())
    return AttemptSpec(
        home=str(store.home.root),
        experiment_id=experiment_id,
        trial_id=trial_id,
        uuid=attempt.uuid,
        number=attempt.number,
        managed=False,
        seed=store.catalog.trial(trial_id).seed,
        hparams=dict(hparams),
        config=dict(config),
        snapshot=snapshot,
        latest_checkpoint=attempt.checkpoint_uuid,
        steps_completed=attempt.resumed_step or 0,
    )


def finish(store: Store, spec: AttemptSpec, outcome: Outcome) -> None:
    """The first error that any rank recorded counts over the chief's `outcome`."""
    attempt = store.attempts.account(store.attempts.of_trial(spec.trial_id)[spec.number - 1])
    if attempt.outcome and attempt.error:
        outcome = attempt.outcome
    store.attempts.end(attempt, outcome, _STATES.get(outcome, State.ERROR), error=attempt.error)


def _find(
    connection: sa.Connection,
    table: sa.Table,
    external_id: str | None,
    *conditions: sa.ColumnElement[bool],
) -> int | None:
    if external_id is None:
        return None
    query = sa.select(table.c.id).where(table.c.external_id == external_id, *conditions)
    found: int | None = connection.scalar(query)
    return found
