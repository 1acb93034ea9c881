"""The life of an attempt: starting it, ending it, and clearing up after one that vanished."""

import contextlib
import time
import uuid
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import leases
from undeterred.catalog import schema as t
from undeterred.catalog.attempts import exits, restarts
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import checkpoints, experiments
from undeterred.catalog.ingestion.ingester import Ingester
from undeterred.catalog.leases import Lease
from undeterred.catalog.removals import Removals, schedule_locations
from undeterred.catalog.rows import WAITING_FOR, AttemptRow, CheckpointState, Request, State
from undeterred.catalog.sql import fetch
from undeterred.journal.records import Outcome, StepCounts
from undeterred.storage.backend import staged_for, staging_in
from undeterred.system import stop_signals
from undeterred.system.home import Home
from undeterred.system.processes import Process

_STATES_OF_SCRIPTS = {
    Outcome.COMPLETED: State.COMPLETED,
    Outcome.INVALID_HP: State.COMPLETED,
    Outcome.KILLED: State.CANCELED,
}

# Every trial runs these, and building a statement takes longer than running it.
_TRIAL, _ATTEMPT = (sa.bindparam(name, type_=sa.Integer) for name in ("trial", "attempt"))
_OF_TRIAL = t.attempts.select().where(t.attempts.c.trial_id == _TRIAL).order_by(t.attempts.c.id)
_WITH_ID = t.attempts.select().where(t.attempts.c.id == _ATTEMPT)
_ADD = t.attempts.insert().returning(t.attempts)
_CHANGE = t.attempts.update().where(t.attempts.c.id == _ATTEMPT)
_CHANGE_IF_OPEN = _CHANGE.where(t.attempts.c.ended.is_(None))
_CHANGE_TRIAL = t.trials.update().where(t.trials.c.id == _TRIAL)
_SET_FIRST_THREADS = _CHANGE_TRIAL.where(t.trials.c.threads.is_(None))
_UNMANAGED_OWNER = (
    sa.select(t.experiments.c.id)
    .join(t.trials)
    .where(t.trials.c.id == _TRIAL, ~t.experiments.c.managed)
)
_DISCARD_BEGUN = (
    t.checkpoints.delete()
    .where(t.checkpoints.c.trial_id == _TRIAL, t.checkpoints.c.state == CheckpointState.ACTIVE)
    .returning(t.checkpoints.c.location)
)
# And every call of the client runs these.
_SUPERVISORS = sa.select(t.experiments.c.id, t.experiments.c.supervisor).where(
    t.experiments.c.state == State.RUNNING, t.experiments.c.managed
)
_OPEN_SCRIPTS = (
    sa.select(t.attempts)
    .select_from(t.attempts.join(t.trials).join(t.experiments))
    .where(t.attempts.c.ended.is_(None), ~t.experiments.c.managed)
)


class Attempts:
    """Starts and ends attempts, and releases those whose processes have died."""

    def __init__(self, home: Home, database: Database, ingester: Ingester) -> None:
        self._home = home
        self._database = database
        self._ingester = ingester
        self._removals = Removals(home, database)

    def of_trial(self, trial_id: int) -> list[AttemptRow]:
        with self._database.reading() as connection:
            return fetch(connection, _OF_TRIAL, AttemptRow, trial=trial_id)

    def unrevoked(self, experiment_id: int, outcome: Outcome) -> list[AttemptRow]:
        """The latest attempt of each of an experiment's trials, where it ended this way."""
        trial_ids = sa.select(t.trials.c.id).filter_by(experiment_id=experiment_id)
        chosen = (t.attempts.c.trial_id.in_(trial_ids), t.attempts.c.outcome == outcome)
        with self._database.reading() as connection:
            return _attempts(connection, *chosen, ~t.attempts.c.revoked)

    def last_steps(self, trial_id: int) -> dict[str, int]:
        """The highest step in each group."""
        with self._database.reading() as connection:
            return restarts.last_steps(connection, trial_id)

    def step_counts(self, attempt_uuid: str) -> StepCounts:
        with self._database.reading() as connection:
            return restarts.step_counts(connection, attempt_uuid)

    def best_without_repeats(self, attempt_uuid: str) -> float | None:
        with self._database.reading() as connection:
            return restarts.best_without_repeats(connection, attempt_uuid)

    def start(
        self,
        trial_id: int,
        *,
        threads: int | None = None,
        script: Process | None = None,
        within: sa.Connection | None = None,
        **columns: Any,
    ) -> AttemptRow:
        """Begin a trial's next attempt from its latest checkpoint, and revoke those before it.

        What our own loop recorded past that checkpoint is hidden, unless the attempt is a `script`
        that no supervisor runs. `threads` is kept only from the trial's first attempt. `within`
        is the transaction of a caller that has ingested what the earlier attempts wrote.
        """
        transaction = contextlib.nullcontext(within) if within else self._caught_up_on(trial_id)
        with transaction as connection:
            earlier = fetch(connection, _OF_TRIAL, AttemptRow, trial=trial_id)
            row: dict[str, Any] = {
                "uuid": str(uuid.uuid4()),
                "trial_id": trial_id,
                "number": len(earlier) + 1,
                "processes": [script] if script else [],
                "started": time.time(),
                "bookmark": {},
                **columns,
            }
            if earlier:
                row |= self._supersede(connection, trial_id, managed=script is None)
            (started,) = fetch(connection, _ADD, AttemptRow, **row)
            connection.execute(_SET_FIRST_THREADS, {"trial": trial_id, "threads": threads})
            _move_trial(connection, trial_id, State.RUNNING)
        if earlier and not within:
            self._removals.carry_out()
        return started

    def record_processes(self, attempt: AttemptRow, processes: Sequence[Process]) -> None:
        with self._database.writing() as connection:
            connection.execute(_CHANGE, {"attempt": attempt.id, "processes": list(processes)})

    def account(self, attempt: AttemptRow) -> AttemptRow:
        """Return an attempt, with the outcome that its own processes recorded, if they did."""
        with self._ingester.after_ingesting(attempt.uuid) as connection:
            return fetch(connection, _WITH_ID, AttemptRow, attempt=attempt.id)[0]

    def end(
        self,
        attempt: AttemptRow,
        outcome: Outcome,
        trial_state: State,
        *,
        error: str | None = None,
        counts_as_restart: bool = False,
    ) -> None:
        done = {"progress": 1.0} if outcome is Outcome.COMPLETED else {}
        with self._ingester.after_ingesting(attempt.uuid) as connection:
            if self._close(connection, attempt, outcome, error):
                _move_trial(connection, attempt.trial_id, trial_state, **done)
                if counts_as_restart:
                    restarted = _CHANGE_TRIAL.values(restarts=t.trials.c.restarts + 1)
                    connection.execute(restarted, {"trial": attempt.trial_id})
        self._removals.carry_out()

    def end_script(
        self, attempt_uuid: str, outcome: Outcome, error: str | None = None, at: float | None = None
    ) -> None:
        """End a script's attempt. An error that its processes recorded overrides `outcome`."""
        with self._ingester.after_ingesting(attempt_uuid) as connection:
            _reopen_if_lapsed(connection, attempt_uuid)
            own = t.attempts.c.uuid == attempt_uuid
            for attempt in _attempts(connection, own, t.attempts.c.ended.is_(None)):
                _end_script(connection, attempt, outcome, error, at or time.time())
                self._discard_half_written(connection, attempt)
            leases.settle(connection, own)
        stop_signals.remove_notes(self._home.root, attempt_uuid)
        self._removals.carry_out()

    def renew_lease(self, attempt_uuid: str) -> None:
        with self._database.writing() as connection:
            _reopen_if_lapsed(connection, attempt_uuid)
            own = sa.select(t.attempts.c.id).filter_by(uuid=attempt_uuid)
            leases.renew(connection, t.leases.c.attempt_id.in_(own))

    def release(self, experiment_id: int, state: State, dead_supervisor: Any = None) -> State:
        """End a supervisor's claim. Return the state that the experiment is left in."""
        self._ingester.ingest()
        with self._database.writing() as connection:
            row = connection.execute(t.experiments.select().filter_by(id=experiment_id)).one()
            if dead_supervisor is not None and row.supervisor != dead_supervisor:
                return State(row.state)  # Another process has seen to it, and may have claimed it.
            if state is State.PAUSED and row.request in (Request.CANCEL, Request.KILL):
                state = State.CANCELED
            own = t.trials.c.experiment_id == experiment_id
            for attempt in _open_attempts(connection, sa.select(t.trials.c.id).where(own)):
                self._close(connection, attempt, Outcome.LOST, attempt.error)
            exits.complete_finished(connection, experiment_id)
            unfinished = t.trials.c.state.in_([s for s in State if not s.is_final])
            queued = (t.trials.c.state == State.QUEUED, t.trials.c.status.startswith(WAITING_FOR))
            connection.execute(t.trials.update().where(own, *queued).values(status=None))
            left = experiments.state_change(State.CANCELED if state.is_final else state)
            connection.execute(t.trials.update().where(own, unfinished).values(left))
            experiment = t.experiments.update().filter_by(id=experiment_id)
            connection.execute(
                experiment.values(**experiments.state_change(state), supervisor=None, request=None)
            )
        self._removals.carry_out()
        return state

    def release_abandoned(self) -> None:
        """End what a dead supervisor or script left, so that neither shows as running."""
        with self._database.reading() as connection:
            supervisors = connection.execute(_SUPERVISORS).all()
            open_attempts = fetch(connection, _OPEN_SCRIPTS, AttemptRow)
            held = _leases(connection) if open_attempts else {}
        for attempt in open_attempts:
            lease = held.get(attempt.id)
            # What a remote script left is still to be delivered, even if it ran on this host.
            is_local = not (lease and lease.server)
            if is_local and any(process.runs_here() for process in attempt.processes):
                continue
            if not attempt.error and (stop := stop_signals.cause(self._home.root, attempt.uuid)):
                with self._database.writing() as connection:
                    stopped = {"attempt": attempt.id, "outcome": Outcome.KILLED, "error": stop}
                    connection.execute(_CHANGE_IF_OPEN, stopped)
            if is_local and not any(process.may_be_alive() for process in attempt.processes):
                self.end_script(attempt.uuid, Outcome.LOST)
            elif lease and lease.has_lapsed():
                self._lapse(attempt)
        for experiment_id, supervisor in supervisors:
            if not msgspec.convert(supervisor, Process).may_be_alive():
                self.release(experiment_id, State.PAUSED, supervisor)

    def _caught_up_on(self, trial_id: int) -> contextlib.AbstractContextManager[sa.Connection]:
        earlier = self.of_trial(trial_id)
        return (
            self._ingester.after_ingesting(earlier[-1].uuid)
            if earlier
            else self._database.writing()
        )

    def _lapse(self, attempt: AttemptRow) -> None:
        """The script may only be cut off, so a checkpoint that it is writing is left alone."""
        own = t.attempts.c.id == attempt.id
        with self._ingester.after_ingesting(attempt.uuid) as connection:
            if any(lease.has_lapsed() for lease in _leases(connection, own).values()):
                _end_script(
                    connection, _attempts(connection, own)[0], Outcome.LOST, None, time.time()
                )

    def _supersede(
        self, connection: sa.Connection, trial_id: int, *, managed: bool
    ) -> dict[str, Any]:
        for attempt in _open_attempts(connection, [trial_id]):
            self._close(connection, attempt, Outcome.LOST, None)
        # One whose lease lapsed was ended without this.
        for attempt in _attempts(connection, t.attempts.c.trial_id == trial_id)[-1:]:
            self._discard_half_written(connection, attempt)
        connection.execute(t.attempts.update().filter_by(trial_id=trial_id).values(revoked=True))
        leases.settle(connection, t.attempts.c.trial_id == trial_id)
        latest = checkpoints.latest(connection, trial_id)
        start = {"checkpoint_uuid": latest.uuid, "resumed_step": latest.step} if latest else {}
        return {
            **start,
            "bookmark": restarts.go_back(connection, trial_id, latest, managed=managed),
        }

    def _close(
        self, connection: sa.Connection, attempt: AttemptRow, outcome: Outcome, error: str | None
    ) -> bool:
        """Return False if the attempt had been closed already."""
        closing = {"attempt": attempt.id, "outcome": outcome, "error": error, "ended": time.time()}
        if not connection.execute(_CHANGE_IF_OPEN, closing).rowcount:
            return False
        self._discard_half_written(connection, attempt)
        return True

    def _discard_half_written(self, connection: sa.Connection, attempt: AttemptRow) -> None:
        """The files go after the transaction, as a bucket must not be awaited under the lock."""
        own = {"trial_id": attempt.trial_id}
        unwanted = set(connection.scalars(_DISCARD_BEGUN, {"trial": attempt.trial_id}).all())
        staging = staging_in(self._home.attempt(attempt.trial_id, attempt.number))
        if staging.exists():
            unwanted |= staged_for(staging)
            for table in (t.checkpoints, t.artifacts):
                unwanted -= set(connection.scalars(sa.select(table.c.location).filter_by(**own)))
            self._removals.schedule(connection, [staging])
        schedule_locations(connection, unwanted)


def _end_script(
    connection: sa.Connection, attempt: AttemptRow, outcome: Outcome, error: str | None, at: float
) -> None:
    # One that could not write to the catalog as it closed has left its outcome in its journal.
    has_ended_itself = outcome is Outcome.LOST and attempt.outcome in _STATES_OF_SCRIPTS
    if attempt.outcome and (attempt.error or has_ended_itself):
        outcome, error = attempt.outcome, attempt.error
    own = t.attempts.update().filter_by(id=attempt.id)
    connection.execute(own.values(outcome=outcome, error=error, ended=at))
    done = {"progress": 1.0} if outcome is Outcome.COMPLETED else {}
    so_far = (t.attempts.c.trial_id == attempt.trial_id, t.attempts.c.number <= attempt.number)
    state = _state_of_script([one.outcome for one in _attempts(connection, *so_far)])
    _move_trial(connection, attempt.trial_id, state, ended=at, **done)


def _state_of_script(outcomes: Sequence[Outcome | None]) -> State:
    """A run that has completed stays so, whatever becomes of a script that continues it.

    A later script that was refused has done nothing to it.
    """
    kept = [outcomes[0], *(outcome for outcome in outcomes[1:] if outcome is not Outcome.REFUSED)]
    states = [_STATES_OF_SCRIPTS.get(outcome or Outcome.LOST, State.ERROR) for outcome in kept]
    return State.COMPLETED if State.COMPLETED in states else states[-1]


def _reopen_if_lapsed(connection: sa.Connection, attempt_uuid: str) -> None:
    c = t.attempts.c
    for attempt in _attempts(
        connection, c.uuid == attempt_uuid, c.ended.is_not(None), leases.IS_UNSETTLED
    ):
        own_account = attempt.outcome if attempt.error else None
        own = t.attempts.update().filter_by(id=attempt.id)
        connection.execute(own.values(outcome=own_account, ended=None))
        _move_trial(connection, attempt.trial_id, State.RUNNING)


def _leases(connection: sa.Connection, *among: sa.ColumnElement[bool]) -> dict[int, Lease]:
    """Those of open attempts, by attempt."""
    query = sa.select(t.leases).join(t.attempts).where(t.attempts.c.ended.is_(None), *among)
    return {lease.attempt_id: lease for lease in fetch(connection, query, Lease)}


def _move_trial(connection: sa.Connection, trial_id: int, state: State, **changes: Any) -> None:
    """Change a trial's state. An experiment with no supervisor follows its trials."""
    connection.execute(
        _CHANGE_TRIAL, {"trial": trial_id, **experiments.state_change(state), **changes}
    )
    experiment_id = connection.scalar(_UNMANAGED_OWNER, {"trial": trial_id})
    if experiment_id is not None:
        of_trials = sa.select(t.trials.c.state).filter_by(experiment_id=experiment_id).distinct()
        states = set(connection.scalars(of_trials))
        overall = next((s for s in (State.RUNNING, State.COMPLETED) if s.value in states), state)
        experiment = t.experiments.update().filter_by(id=experiment_id)
        change = experiments.state_change(overall)
        if overall.is_final and "ended" in changes:
            last = sa.select(sa.func.max(t.trials.c.ended)).filter_by(experiment_id=experiment_id)
            change["ended"] = last.scalar_subquery()
        connection.execute(experiment.values(change))


def _open_attempts(connection: sa.Connection, trial_ids: Any) -> list[AttemptRow]:
    return _attempts(connection, t.attempts.c.trial_id.in_(trial_ids), t.attempts.c.ended.is_(None))


def _attempts(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[AttemptRow]:
    query = t.attempts.select().where(*conditions).order_by(t.attempts.c.id)
    return fetch(connection, query, AttemptRow)
