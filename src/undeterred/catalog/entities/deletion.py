"""Delete checkpoints and experiments, unless something still needs them."""

import logging
from collections.abc import Sequence
from typing import Any

import pathspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.entities import checkpoints, experiments
from undeterred.catalog.removals import Removals, discard_artifacts, schedule_locations
from undeterred.catalog.rows import CheckpointRow, CheckpointState, State
from undeterred.errors import CheckpointNotFound, UndeterredError
from undeterred.storage import locations, snapshot
from undeterred.storage.files import METADATA_FILE
from undeterred.system import secrets
from undeterred.system.disk import writing_to
from undeterred.system.home import Home

logger = logging.getLogger(__name__)

_UNFINISHED = [state for state in State if not state.is_final]


class Deletion:
    """Deletes things: it decides and marks in one transaction, and removes the files after it."""

    def __init__(self, home: Home, removals: Removals) -> None:
        self._home = home
        self._removals = removals
        self.transaction = removals.after_commit

    def checkpoint(self, uuid: str, *, asking_trial: int | None = None) -> None:
        """Delete a checkpoint. A trial may give up its own chance to resume."""
        with self.transaction() as connection:
            row = checkpoints.find(connection, uuid)
            if row.state is not CheckpointState.DELETED:
                _require_unneeded(connection, row, asking_trial)
                self.discard(connection, [row])

    def checkpoint_files(self, uuid: str, globs: Sequence[str]) -> None:
        with self.transaction() as connection:
            row = checkpoints.find(connection, uuid)
            if row.state is CheckpointState.DELETED:
                raise CheckpointNotFound(f"Checkpoint {uuid} has been deleted.")
            _require_unneeded(connection, row)
            self._thin_out(connection, row, _matching(row, globs))

    def experiment(self, experiment_id: int) -> None:
        with self.transaction() as connection:
            experiment = _idle_experiment(connection, experiment_id)
            trial_ids = sa.select(t.trials.c.id).filter_by(experiment_id=experiment_id)
            own = t.checkpoints.c.trial_id.in_(trial_ids)
            others = t.experiments.c.id != experiment_id
            if need := _registration(connection, own) or _warm_start(connection, own, others):
                raise UndeterredError(f"Cannot delete experiment {experiment_id}. {need}")

            stored = t.checkpoints.select().where(
                own, t.checkpoints.c.state != CheckpointState.DELETED
            )
            for row in connection.execute(stored).all():
                self._schedule_folder(connection, row.location, row.state)
            discard_artifacts(connection, t.artifacts.c.trial_id.in_(trial_ids))
            folders = map(self._home.trial, connection.scalars(trial_ids))
            self._removals.schedule(connection, [*folders, self._home.experiment(experiment_id)])
            self._removals.schedule(connection, [secrets.path(self._home, experiment.uuid)])
            uuids = sa.select(t.checkpoints.c.uuid).where(own)
            uses = t.checkpoint_uses.delete().where(t.checkpoint_uses.c.checkpoint_uuid.in_(uuids))
            connection.execute(uses)
            connection.execute(t.experiments.delete().filter_by(id=experiment_id))
            self._drop_snapshot_if_unused(connection, experiment.snapshot)

    def tensorboard_files(self, experiment_id: int) -> None:
        with self.transaction() as connection:
            _idle_experiment(connection, experiment_id)
            trial_ids = sa.select(t.trials.c.id).filter_by(experiment_id=experiment_id)
            folders = [self._home.trial(i) / "tensorboard" for i in connection.scalars(trial_ids)]
            self._removals.schedule(connection, folders)

    def discard(self, connection: sa.Connection, rows: Sequence[CheckpointRow]) -> None:
        """Delete checkpoints that the caller has found, in this `transaction`, to be unneeded."""
        for row in rows:
            own = t.checkpoints.update().filter_by(uuid=row.uuid)
            connection.execute(own.values(state=CheckpointState.DELETED, files={}))
            self._schedule_folder(connection, row.location, row.state)

    def _thin_out(self, connection: sa.Connection, row: CheckpointRow, names: set[str]) -> None:
        left = {name: file for name, file in row.files.items() if name not in names}
        if all(name == METADATA_FILE or name.endswith("/") for name in left):
            self.discard(connection, [row])
            return
        own = t.checkpoints.update().filter_by(uuid=row.uuid)
        is_damaged = row.state is CheckpointState.ERROR
        state = row.state if is_damaged else CheckpointState.PARTIALLY_DELETED
        connection.execute(own.values(state=state, files=left))
        backend = locations.backend(self._home, row.location)
        schedule_locations(connection, backend.locations_of(names))

    def _schedule_folder(self, connection: sa.Connection, location: str, state: str) -> None:
        if (
            state != CheckpointState.ACTIVE
            and locations.backend(self._home, location).is_known_gone()
        ):
            folder = self._home.locate(location)
            logger.warning("Checkpoint %s was already gone from %s.", folder.name, folder.parent)
        schedule_locations(connection, [location])

    def _drop_snapshot_if_unused(self, connection: sa.Connection, name: str | None) -> None:
        """Not scheduled for later: by then a new experiment could be using the same code."""
        users = sa.select(t.experiments.c.id).filter_by(snapshot=name).limit(1)
        if name and connection.scalar(users) is None:
            with writing_to(self._home.snapshots):
                snapshot.remove(self._home, name)


def _idle_experiment(connection: sa.Connection, experiment_id: int) -> "sa.Row[Any]":
    experiment = experiments.stored_experiment(connection, experiment_id)
    if experiment.state in (State.QUEUED, State.RUNNING):
        remedy = "Pause, cancel or kill it" if experiment.managed else "End its script"
        raise UndeterredError(f"Experiment {experiment_id} is running. {remedy} first.")
    return experiment


def _matching(row: CheckpointRow, globs: Sequence[str]) -> set[str]:
    names: set[str] = set()
    for glob in globs:
        try:
            pattern = pathspec.GitIgnoreSpec.from_lines([f"/{glob.removeprefix('./')}"])
        except ValueError:
            raise UndeterredError(f"{glob!r} is not a valid glob.") from None
        matched = set(filter(pattern.match_file, row.files)) - {METADATA_FILE}
        if not matched:
            raise CheckpointNotFound(f"Checkpoint {row.uuid} has no file to remove at {glob!r}.")
        names |= matched
    folders = tuple(name for name in names if name.endswith("/"))
    return names | {name for name in row.files if name.startswith(folders)}


def _require_unneeded(
    connection: sa.Connection, row: CheckpointRow, asking_trial: int | None = None
) -> None:
    own = t.checkpoints.c.uuid == row.uuid
    need = _registration(connection, own) or _warm_start(connection, own)
    if not need and row.trial_id != asking_trial:
        need = _resumption(connection, row)
    if need:
        raise UndeterredError(need)


def _registration(connection: sa.Connection, among: sa.ColumnElement[bool]) -> str | None:
    query = sa.select(t.checkpoints.c.uuid, t.model_versions.c.number, t.models.c.name)
    query = query.join_from(t.checkpoints, t.model_versions).join(t.models).where(among)
    if found := connection.execute(query).first():
        return (
            f"Checkpoint {found.uuid} is registered as version {found.number} of model "
            f"{found.name!r}. Delete that version first."
        )
    return None


def _warm_start(connection: sa.Connection, *among: sa.ColumnElement[bool]) -> str | None:
    query = sa.select(t.checkpoints.c.uuid, t.experiments.c.id).where(
        t.experiments.c.source_checkpoint == t.checkpoints.c.uuid,
        t.experiments.c.state.in_(_UNFINISHED),
        *among,
    )
    if found := connection.execute(query).first():
        return (
            f"Checkpoint {found.uuid} is what experiment {found.id} starts its trials from. "
            "Let that experiment end, or cancel it."
        )
    return None


def _resumption(connection: sa.Connection, row: CheckpointRow) -> str | None:
    state = connection.scalar(sa.select(t.trials.c.state).filter_by(id=row.trial_id))
    latest = checkpoints.latest(connection, row.trial_id)
    if state in _UNFINISHED and latest and latest.uuid == row.uuid:
        return (
            f"Checkpoint {row.uuid} is what trial {row.trial_id} would resume from. "
            "Let that trial end, or kill it."
        )
    return None
