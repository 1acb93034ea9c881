"""What a supervisor keeps in the catalog: its searcher's events, and what the user asks of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import hparam_index
from undeterred.catalog import schema as t
from undeterred.catalog.attempts import exits
from undeterred.catalog.database.base import home_of
from undeterred.catalog.entities import checkpoints, experiments
from undeterred.catalog.rows import AttemptRow, LogRow, Request, State
from undeterred.catalog.sql import fetch
from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.journal.records import SYSTEM, VALIDATION
from undeterred.system import secrets as vault


class SearchEvent(msgspec.Struct, frozen=True):
    """A validation, or with `exit` the end of a trial."""

    trial_number: int
    report_id: int | None = None
    step: int | None = None
    metrics: dict[str, Any] | None = None
    exit: str | None = None


class NewTrial(msgspec.Struct, frozen=True):
    number: int
    hparams: dict[str, Any]
    seed: int


class Supervision:
    """The queries of one experiment's supervisor. None grows slower as trials are added."""

    def __init__(self, store: Store, experiment_id: int) -> None:
        self._database = store.database
        self._id = experiment_id
        self._experiment = t.experiments.c.id == experiment_id
        self._trials = t.trials.c.experiment_id == experiment_id

    def search_events(self) -> list[SearchEvent]:
        query = t.search_events.select().filter_by(experiment_id=self._id).order_by("id")
        with self._database.reading() as connection:
            return fetch(connection, query, SearchEvent)

    def validations_after(self, report_id: int) -> tuple[list[SearchEvent], int]:
        """The validations stored since a report, and the id to ask from next time."""
        with self._database.reading() as connection:
            newest = connection.scalar(_NEWEST_REPORT) or 0
            if newest <= report_id:
                return [], report_id
            since = {"after": report_id, "experiment": self._id}
            return fetch(connection, _VALIDATIONS_AFTER, SearchEvent, **since), newest

    def newest_log_id(self) -> int:
        with self._database.reading() as connection:
            return connection.scalar(_NEWEST_LOG) or 0

    def logs_after(self, log_id: int, limit: int) -> tuple[list[LogRow], int]:
        """Its trials' lines that were stored since one, and the id to ask from next time."""
        c = t.logs.c
        own = (c.trial_id + 0).in_(sa.select(t.trials.c.id).where(self._trials))  # As below.
        query = t.logs.select().where(c.id > log_id, own).order_by(c.id).limit(limit)
        with self._database.reading() as connection:
            lines = fetch(connection, query, LogRow)
            if len(lines) == limit:
                return lines, lines[-1].id
            return lines, connection.scalar(_NEWEST_LOG) or 0

    def record_search(
        self, events: Sequence[SearchEvent], created: Sequence[NewTrial], stops: Mapping[int, int]
    ) -> list[int]:
        """Commit events together with what the searcher made of them. Return the new trials' ids.

        `stops` maps a trial's number to the step at which it is to end.
        """
        with self._database.writing() as connection:
            if events:
                rows = [{**msgspec.structs.asdict(e), "experiment_id": self._id} for e in events]
                connection.execute(t.search_events.insert(), rows)
            ids = [
                experiments.add_trial(connection, self._id, n.number, n.hparams, n.seed)
                for n in created
            ]
            for number, step in stops.items():
                stopped = t.trials.update().where(self._trials, t.trials.c.number == number)
                connection.execute(stopped.values(stop_step=step))
            return ids

    def open_attempts(self) -> list[AttemptRow]:
        query = sa.select(t.attempts).join(t.trials)
        query = query.where(self._trials, t.attempts.c.ended.is_(None))
        with self._database.reading() as connection:
            return fetch(connection, query, AttemptRow)

    def complete_finished(self) -> None:
        """Complete the trials that had finished when their attempts were closed as lost."""
        with self._database.writing() as connection:
            exits.complete_finished(connection, self._id)

    def series_names(self) -> list[tuple[str, str]]:
        """The group and name of each series that its trials logged, validation's first."""
        c = t.series.c
        query = sa.select(c.group, c.name).join(t.trials).where(self._trials, c.group != SYSTEM)
        with self._database.reading() as connection:
            found = [(group, name) for group, name in connection.execute(query.distinct())]
        return sorted(found, key=lambda key: (key[0] != VALIDATION, key))

    def end_trial(self, trial_id: int, state: State) -> None:
        """End a trial that has no attempt running."""
        with self._database.writing() as connection:
            waiting = t.trials.c.state.in_([State.QUEUED, State.PAUSED])
            trial = t.trials.update().where(t.trials.c.id == trial_id, waiting)
            connection.execute(trial.values(experiments.state_change(state)))

    def set_status(self, trial_id: int, status: str | None) -> None:
        with self._database.writing() as connection:
            connection.execute(t.trials.update().filter_by(id=trial_id).values(status=status))

    def record_error(self, error: str) -> None:
        with self._database.writing() as connection:
            connection.execute(t.experiments.update().where(self._experiment).values(error=error))

    def revision(self) -> int:
        """A number that changes whenever the user asks for something."""
        with self._database.reading() as connection:
            return int(connection.execute(_REVISION, {"experiment": self._id}).scalar_one())

    def count_trials(self) -> dict[State, int]:
        query = sa.select(t.trials.c.state, sa.func.count()).where(self._trials).group_by("state")
        with self._database.reading() as connection:
            return {State(state): count for state, count in connection.execute(query)}

    def request(self, request: Request) -> State:
        """Leave a request for the supervisor, if there is one. Return the experiment's state."""
        with self._database.writing() as connection:
            row = connection.execute(t.experiments.select().where(self._experiment)).one()
            connection.execute(t.served_experiments.delete().filter_by(experiment_id=self._id))
            if row.state == State.RUNNING:
                standing = Request(row.request or request)
                self._revise(connection, request=max(standing, request, key=list(Request).index))
            return State(row.state)

    def request_kill(self, trial_id: int) -> None:
        with self._database.writing() as connection:
            connection.execute(t.trials.update().filter_by(id=trial_id).values(kill_requested=True))
            self._revise(connection)

    def reconfigure(self, **columns: Any) -> None:
        with self._database.writing() as connection:
            self._revise(connection, **columns)

    def reopen(self, hparams_by_trial: Mapping[int, Any], **columns: Any) -> None:
        """Change an experiment that is not running, and give these of its trials a fresh start."""
        paused = experiments.state_change(State.PAUSED)
        with self._database.writing() as connection:
            if connection.scalar(sa.select(t.experiments.c.supervisor).where(self._experiment)):
                raise UndeterredError(f"Experiment {self._id} is running. Pause it first.")
            self._revise(connection, **paused, **columns, error=None)
            for trial_id, hparams in hparams_by_trial.items():
                latest = checkpoints.latest(connection, trial_id)
                changes = {"hparams": hparams, "continued_from": latest.uuid if latest else None}
                trial = t.trials.update().filter_by(id=trial_id)
                connection.execute(
                    trial.values(**paused, **changes, restarts=0, kill_requested=False)
                )
                hparam_index.write(connection, trial_id, hparams)

    def _revise(
        self, connection: sa.Connection, secrets: vault.Secrets | None = None, **changes: Any
    ) -> None:
        if secrets:
            uuid = experiments.stored_experiment(connection, self._id).uuid
            vault.save(home_of(connection), uuid, secrets)
        experiment = t.experiments.update().where(self._experiment)
        connection.execute(experiment.values(**changes, revision=t.experiments.c.revision + 1))


_REVISION = sa.select(t.experiments.c.revision).filter_by(id=sa.bindparam("experiment"))
_NEWEST_LOG = sa.select(sa.func.max(t.logs.c.id))
_NEWEST_REPORT = sa.select(sa.func.max(t.reports.c.id))
_VALIDATIONS_AFTER = (
    sa.select(
        t.trials.c.number.label("trial_number"),
        t.reports.c.id.label("report_id"),
        t.reports.c.step,
        t.reports.c.metrics,
    )
    .join_from(t.reports, t.trials)
    .where(
        t.reports.c.id > sa.bindparam("after"),
        # The sum keeps SQLite on the primary key, and off an index over the whole experiment.
        t.reports.c.experiment_id + 0 == sa.bindparam("experiment"),
        t.reports.c.group == VALIDATION,
        ~t.reports.c.hidden,
    )
    .order_by(t.reports.c.id)
)
