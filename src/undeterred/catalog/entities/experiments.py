"""Experiments and trials: creating them, finding them, and changing their states."""

import time
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import hparam_index
from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database, home_of
from undeterred.catalog.entities import workspaces
from undeterred.catalog.entities.edits import ExperimentEdit
from undeterred.catalog.rows import CheckpointState, ExperimentRow, State, TrialRow, require_name
from undeterred.catalog.sql import fetch, possible_id
from undeterred.errors import CheckpointNotFound, NotFoundException, UndeterredError
from undeterred.journal.records import SYSTEM, TRAINING, VALIDATION
from undeterred.storage.files import vacate
from undeterred.system import secrets as vault
from undeterred.system.masking import Masker
from undeterred.system.processes import Process, user_name


class Catalog:
    """Creates, reads and edits experiments and trials."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def create_experiment(self, config: Mapping[str, Any], **columns: Any) -> int:
        """Add a paused experiment, which runs once a supervisor claims it."""
        with self._database.writing() as connection:
            return add_experiment(connection, config, managed=True, **columns)

    def claim(self, experiment_id: int, supervisor: Process) -> None:
        """Make a process the one that runs an experiment. There is never more than one."""
        with self._database.writing() as connection:
            experiment = _experiment(connection, experiment_id)
            if not experiment.managed:
                raise UndeterredError(
                    f"Experiment {experiment_id} was recorded by a script, which alone can run it."
                )
            if experiment.state.is_final:
                raise UndeterredError(
                    f"Experiment {experiment_id} has already ended, as {experiment.state.value}."
                )
            if experiment.supervisor not in (None, supervisor):
                raise UndeterredError(
                    f"Experiment {experiment_id} is already running, in {experiment.supervisor}."
                )
            claimed = t.experiments.update().where(t.experiments.c.id == experiment_id)
            connection.execute(
                claimed.values(state=State.RUNNING, supervisor=supervisor, error=None)
            )
            paused = (t.trials.c.experiment_id == experiment_id, t.trials.c.state == State.PAUSED)
            connection.execute(t.trials.update().where(*paused).values(state=State.QUEUED))

    def set_served(self, experiment_id: int, is_served: bool) -> None:
        """Say whether a server that starts should resume it. Asking it to stop unsets this."""
        with self._database.writing() as connection:
            connection.execute(t.served_experiments.delete().filter_by(experiment_id=experiment_id))
            if is_served:
                connection.execute(t.served_experiments.insert(), {"experiment_id": experiment_id})

    def interrupted_while_served(self) -> list[int]:
        query = sa.select(t.experiments.c.id).join(t.served_experiments).order_by("id")
        with self._database.reading() as connection:
            return list(connection.scalars(query.where(t.experiments.c.state == State.PAUSED)))

    def add_trial(self, experiment_id: int, number: int, hparams: Any, seed: int) -> int:
        with self._database.writing() as connection:
            return add_trial(connection, experiment_id, number, hparams, seed)

    def experiment(self, experiment_id: int) -> ExperimentRow:
        with self._database.reading() as connection:
            return _experiment(connection, experiment_id)

    def edit_experiment(self, experiment_id: int, edit: ExperimentEdit) -> ExperimentRow:
        with self._database.writing() as connection:
            experiment = _experiment(connection, experiment_id)
            known = vault.load(home_of(connection), experiment.uuid).texts
            changes = Masker(known=known).value(edit.columns(experiment))
            if "name" in changes:
                require_name("experiment's name", changes["name"])
            if "project_id" in changes:
                workspaces.require_open(connection, changes["project_id"])
            if changes.get("archived") and not experiment.state.is_final:
                raise UndeterredError(
                    f"Experiment {experiment_id} cannot be archived before it has ended."
                )
            connection.execute(t.experiments.update().filter_by(id=experiment_id).values(changes))
        return self.experiment(experiment_id)

    def experiments(self) -> list[ExperimentRow]:
        with self._database.reading() as connection:
            return fetch(connection, EXPERIMENTS.order_by(t.experiments.c.id), ExperimentRow)

    def trial(self, trial_id: int) -> TrialRow:
        with self._database.reading() as connection:
            found = fetch(connection, _TRIAL, TrialRow, id=possible_id(trial_id))
        if not found:
            raise NotFoundException(f"There is no trial {trial_id}.")
        return found[0]

    def trials(self, experiment_id: int, states: Sequence[State] = tuple(State)) -> list[TrialRow]:
        with self._database.reading() as connection:
            return fetch(connection, _TRIALS_IN, TrialRow, id=experiment_id, states=states)


def add_experiment(
    connection: sa.Connection,
    config: Mapping[str, Any],
    secrets: vault.Secrets | None = None,
    **columns: Any,
) -> int:
    searcher, task_type = config.get("searcher") or {}, config.get("task_type")
    row = {
        "uuid": str(uuid.uuid4()),
        "name": config["name"],
        "description": config.get("description") or "",
        "labels": config.get("labels") or [],
        "task_type": task_type if isinstance(task_type, str) else None,
        "username": user_name(),
        "state": State.PAUSED,
        "config": config,
        "written_config": config,
        "metric": searcher.get("metric"),
        "smaller_is_better": searcher.get("smaller_is_better", True),
        "created": time.time(),
        **columns,
        "project_id": workspaces.project_for(connection, config, columns.get("project_id")),
    }
    # A clone or a fork shares its original's code, and may copy its rows.
    is_older = t.experiments.c.masked.is_(None) & (t.experiments.c.snapshot == row.get("snapshot"))
    has_older = row.get("snapshot") and connection.scalar(sa.select(sa.exists().where(is_older)))
    row["masked"] = None if has_older else True
    # From here on it is safe from retention, but it may have gone since the caller chose it.
    if source := row.get("source_checkpoint"):
        state = connection.scalar(sa.select(t.checkpoints.c.state).filter_by(uuid=source))
        if state == CheckpointState.DELETED:
            raise CheckpointNotFound(f"Checkpoint {source} has been deleted.")
    added = connection.execute(t.experiments.insert().returning(t.experiments.c.id), row)
    experiment_id = int(added.scalar_one())
    vacate(home_of(connection).experiment(experiment_id))
    if secrets:
        vault.save(home_of(connection), row["uuid"], secrets)
    return experiment_id


def add_trial(
    connection: sa.Connection,
    experiment_id: int,
    number: int,
    hparams: Any,
    seed: int,
    **columns: Any,
) -> int:
    row = {
        "uuid": str(uuid.uuid4()),
        "experiment_id": experiment_id,
        "number": number,
        "state": State.QUEUED,
        "hparams": hparams,
        "seed": seed,
        "created": time.time(),
        **columns,
    }
    trial_id = connection.execute(_ADD_TRIAL, row).scalar_one()
    vacate(home_of(connection).trial(trial_id))
    hparam_index.write(connection, trial_id, hparams)
    return int(trial_id)


def state_change(state: State) -> dict[str, Any]:
    return {"state": state, "ended": time.time() if state.is_final else None}


def stored_experiment(connection: sa.Connection, experiment_id: int) -> "sa.Row[Any]":
    """Return an experiment's own columns, without the totals whose cost grows with its trials."""
    found = connection.execute(_STORED_EXPERIMENT, {"id": possible_id(experiment_id)}).first()
    if found is None:
        raise NotFoundException(f"There is no experiment {experiment_id}.")
    return found


def _experiment(connection: sa.Connection, experiment_id: int) -> ExperimentRow:
    found = fetch(connection, _EXPERIMENT, ExperimentRow, id=possible_id(experiment_id))
    if not found:
        raise NotFoundException(f"There is no experiment {experiment_id}.")
    return found[0]


def _from_reports(column: Any, *conditions: sa.ColumnElement[bool]) -> "sa.Select[Any]":
    return sa.select(column).where(~t.reports.c.hidden, *conditions)


def best_validation(*conditions: sa.ColumnElement[bool]) -> sa.ColumnElement[Any]:
    """The best value of the search metric among some reports, for a query on `experiments`."""
    scored = _from_reports(t.reports.c.score, t.reports.c.score.is_not(None), *conditions)
    best = scored.order_by(t.reports.c.score).limit(1).scalar_subquery()
    return sa.case((t.experiments.c.smaller_is_better, 1), else_=-1) * best


def _over_trials(aggregate: Any) -> sa.ColumnElement[Any]:
    own = t.trials.c.experiment_id == t.experiments.c.id
    return sa.func.coalesce(sa.select(aggregate).where(own).scalar_subquery(), 0)


_STARTED, _PLANNED = _over_trials(sa.func.count()), t.experiments.c.planned_trials
_PROGRESS = sa.case(
    (t.experiments.c.state == State.COMPLETED, 1.0),
    else_=_over_trials(sa.func.sum(t.trials.c.progress))
    / sa.case((_STARTED > _PLANNED, _STARTED), else_=_PLANNED),
)
_OF_TRIAL = t.reports.c.trial_id == t.trials.c.id


def _latest_report(group: str) -> sa.ColumnElement[Any]:
    reports = _from_reports(t.reports.c.metrics, _OF_TRIAL, t.reports.c.group == group)
    newest_first = reports.order_by(t.reports.c.step.desc(), t.reports.c.id.desc())
    return newest_first.limit(1).label(f"latest_{group}")


def _last_step(group: str) -> sa.ColumnElement[Any]:
    steps = _from_reports(t.reports.c.step, _OF_TRIAL, t.reports.c.group == group)
    return steps.order_by(t.reports.c.step.desc()).limit(1).scalar_subquery()


def _last_logged_step(of_group: sa.ColumnElement[bool]) -> sa.ColumnElement[Any]:
    c = t.chunks.c
    steps = sa.select(c.max_step).join_from(t.chunks, t.series)
    steps = steps.where(c.attempt_id == t.attempts.c.id, ~c.hidden, of_group)
    furthest = steps.order_by(c.max_step.desc()).limit(1).scalar_subquery()
    attempts = sa.select(sa.func.max(furthest)).select_from(t.attempts)
    return attempts.where(t.attempts.c.trial_id == t.trials.c.id).scalar_subquery()


STEPS_COMPLETED = sa.func.coalesce(
    _last_step(TRAINING),
    _last_step(VALIDATION),
    _last_logged_step(t.series.c.group == TRAINING),
    _last_logged_step(t.series.c.group != SYSTEM),
    0,
)
EXPERIMENTS = sa.select(
    t.experiments,
    t.projects.c.name.label("project"),
    t.projects.c.workspace_id,
    t.workspaces.c.name.label("workspace"),
    _STARTED.label("trial_count"),
    _PROGRESS.label("progress"),
    best_validation(t.reports.c.experiment_id == t.experiments.c.id).label("best_validation"),
    sa.case((_STARTED == 1, _over_trials(STEPS_COMPLETED))).label("steps_completed"),
).select_from(t.experiments.join(t.projects).join(t.workspaces))

TRIALS = sa.select(
    t.trials,
    STEPS_COMPLETED.label("steps_completed"),
    best_validation(_OF_TRIAL, t.reports.c.group == VALIDATION).label("best_validation"),
    _latest_report(TRAINING),
    _latest_report(VALIDATION),
    t.experiments.c.request.label("experiment_request"),
    t.experiments.c.name,
    t.projects.c.name.label("project"),
    t.workspaces.c.name.label("workspace"),
    t.experiments.c.labels,
    t.experiments.c.task_type,
    t.experiments.c.username.label("user"),
).select_from(t.trials.join(t.experiments).join(t.projects).join(t.workspaces))

# A search runs these for every trial, and building a statement takes longer than running it.
_ID = sa.bindparam("id", type_=sa.Integer)
_EXPERIMENT = EXPERIMENTS.where(t.experiments.c.id == _ID)
_STORED_EXPERIMENT = t.experiments.select().where(t.experiments.c.id == _ID)
_TRIAL = TRIALS.where(t.trials.c.id == _ID)
_TRIALS_IN = TRIALS.where(
    t.trials.c.experiment_id == _ID, t.trials.c.state.in_(sa.bindparam("states", expanding=True))
).order_by(t.trials.c.id)
_ADD_TRIAL = t.trials.insert().returning(t.trials.c.id)
