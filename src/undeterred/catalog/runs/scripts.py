"""Attempts of plain scripts, which have no supervisor to open and close them."""

import logging
import random
import time
import uuid
from collections.abc import Mapping
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import leases
from undeterred.catalog import schema as t
from undeterred.catalog.entities import experiments, workspaces
from undeterred.catalog.rows import AttemptRow, State
from undeterred.catalog.runs import prior_runs
from undeterred.catalog.sql import fetch, has_id
from undeterred.catalog.store import Store
from undeterred.errors import NotFoundException, UndeterredError
from undeterred.journal.jobs import Job, PriorRun
from undeterred.journal.records import Outcome
from undeterred.journal.spec import AttemptSpec
from undeterred.system.processes import Process

logger = logging.getLogger(__name__)


class Script(msgspec.Struct, frozen=True):
    """The script that an attempt is for. Only one that uses a server has a `remote_user`."""

    attempt_uuid: str = msgspec.field(default_factory=lambda: str(uuid.uuid4()))
    process: Process = msgspec.field(default_factory=Process.current)
    started: float = msgspec.field(default_factory=time.time)
    remote_user: str | None = None


def begin(
    store: Store,
    config: Mapping[str, Any],
    hparams: Mapping[str, Any],
    *,
    snapshot: str | None = None,
    seed: int | None = None,
    external_experiment_id: str | None = None,
    external_trial_id: str | None = None,
    resume: int | str | bool = False,
    job: Job | None = None,
    script: Script | None = None,
) -> AttemptSpec:
    """Open an attempt for this process, or for `script` unless that has been done already.

    An external id names what to join or continue, as does `resume`: see `undeterred.init`. With
    `resume=True`, the `job` decides among the runs of that name.
    """
    script, job = script or Script(), job or Job()
    if resume is not False or external_trial_id is not None:
        store.refresh()

    def new_trial(connection: sa.Connection) -> int:
        experiment_id = _find(connection, t.experiments, external_experiment_id)
        if experiment_id is None:
            experiment_id = experiments.add_experiment(
                connection,
                config,
                managed=False,
                snapshot=snapshot,
                external_id=external_experiment_id,
                created=script.started,
            )
        return _trial_in(
            connection, experiment_id, external_trial_id, hparams, seed, script.started
        )

    def open_attempt() -> "tuple[AttemptRow, PriorRun | None, sa.Row[Any, Any, Any]]":
        with store.database.writing() as connection:
            own = t.attempts.select().filter_by(uuid=script.attempt_uuid)
            if known := fetch(connection, own, AttemptRow):
                same = sa.select(t.trials.c.id).filter_by(id=known[0].trial_id)
                is_matched = resume is True and known[0].number > 1
                prior_run = prior_runs.choose(connection, same, job) if is_matched else None
                return known[0], prior_run, _settings_of(connection, known[0])
            trial_id, prior_run = _to_continue(connection, config, resume, job)
            attempt = store.attempts.start(
                trial_id or new_trial(connection),
                script=script.process,
                within=connection,
                uuid=script.attempt_uuid,
                started=script.started,
                provenance=prior_runs.provenance_of(job) or None,
            )
            leases.grant(connection, attempt.id, script.remote_user)
            return attempt, prior_run, _settings_of(connection, attempt)

    attempt, prior_run, (trial_seed, experiment_id, stored_config) = store.database.with_retries(
        open_attempt
    )
    if external_trial_id is not None and attempt.number > 1:
        _warn_if_taken_over(store.attempts.of_trial(attempt.trial_id)[attempt.number - 2])
    return AttemptSpec(
        home=str(store.home.root),
        experiment_id=experiment_id,
        trial_id=attempt.trial_id,
        uuid=attempt.uuid,
        number=attempt.number,
        managed=False,
        seed=trial_seed,
        hparams=dict(hparams),
        config=dict(config) if resume is False else stored_config,
        snapshot=snapshot,
        latest_checkpoint=attempt.checkpoint_uuid,
        steps_completed=attempt.resumed_step or 0,
        prior_run=prior_run,
    )


def finish(store: Store, spec: AttemptSpec, outcome: Outcome) -> None:
    store.attempts.end_script(spec.uuid, outcome)


def _warn_if_taken_over(earlier: AttemptRow) -> None:
    if earlier.outcome is Outcome.LOST:
        for process in filter(Process.runs_here, earlier.processes):
            logger.warning(
                "Trial %d was still running, in %s, whose later results will be hidden. "
                "Runs that go side by side each need an external_trial_id of their own.",
                earlier.trial_id,
                process,
            )


def _settings_of(connection: sa.Connection, attempt: AttemptRow) -> "sa.Row[Any, Any, Any]":
    query = sa.select(t.trials.c.seed, t.experiments.c.id, t.experiments.c.config)
    query = query.join_from(t.trials, t.experiments).where(t.trials.c.id == attempt.trial_id)
    return connection.execute(query).one()


def _to_continue(
    connection: sa.Connection, config: Mapping[str, Any], resume: int | str | bool, job: Job
) -> tuple[int | None, PriorRun | None]:
    """The trial's id if there is one, and the run that `resume=True` has matched or passed over."""
    if resume is False:
        return None, None
    query = sa.select(t.trials.c.id, t.trials.c.state, t.experiments.c.managed)
    query = query.select_from(t.trials.join(t.experiments).join(t.projects).join(t.workspaces))
    if isinstance(resume, str | bool):
        name = config["name"] if resume is True else resume
        query = query.where(t.experiments.c.name == name, ~t.experiments.c.managed)
        for key, table in (("project", t.projects), ("workspace", t.workspaces)):
            if resume is True or key in config:
                query = query.where(table.c.name == (config.get(key) or workspaces.DEFAULT_NAME))
        project = f" in project {config['project']!r}" if "project" in config else ""
        missing = f"There is no run named {name!r}{project} to continue."
    else:
        query = query.where(has_id(t.trials.c.id, resume))
        missing = f"There is no trial {resume} to continue."
    prior_run = None
    if resume is True:
        prior_run = prior_runs.choose(connection, query.with_only_columns(t.trials.c.id), job)
        if prior_run is None or prior_run.differing:
            return None, prior_run
        query = query.where(t.trials.c.id == prior_run.trial_id)
    trial = connection.execute(query.order_by(t.trials.c.id.desc()).limit(1)).first()
    if trial is None:
        raise NotFoundException(missing)
    if trial.managed:
        raise UndeterredError(
            f"Trial {trial.id} was not recorded by a script, so no script can continue it."
        )
    if trial.state == State.RUNNING:
        _require_stopped(connection, trial.id, is_named_by_id=not isinstance(resume, str | bool))
    return int(trial.id), prior_run


def _require_stopped(connection: sa.Connection, trial_id: int, *, is_named_by_id: bool) -> None:
    """A requeued job or a new container has another host name, and cannot check the old process.

    Its own note that it was stopped will do then, and so will the user's word.
    """
    unended = t.attempts.select().filter_by(trial_id=trial_id, ended=None)
    for attempt in fetch(connection, unended, AttemptRow):
        for process in attempt.processes:
            if process.runs_here():
                raise UndeterredError(
                    f"Trial {trial_id} is still running, in {process}. End it to continue it."
                )
            if process.may_be_alive() and not (attempt.outcome or is_named_by_id):
                raise UndeterredError(
                    f"Trial {trial_id} may still be running, as {process}. "
                    f"If that has ended, continue it with resume={trial_id}."
                )


def _trial_in(
    connection: sa.Connection,
    experiment_id: int,
    external_id: str | None,
    hparams: Mapping[str, Any],
    seed: int | None,
    created: float,
) -> int:
    siblings = t.trials.c.experiment_id == experiment_id
    if (trial_id := _find(connection, t.trials, external_id, siblings)) is not None:
        return trial_id
    number = connection.execute(sa.select(sa.func.count()).where(siblings)).scalar_one()
    seed = random.SystemRandom().getrandbits(31) if seed is None else seed
    return experiments.add_trial(
        connection, experiment_id, number, hparams, seed, external_id=external_id, created=created
    )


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
