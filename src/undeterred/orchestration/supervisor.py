"""Run one experiment: start its trials, restart those that fail, and pause on request."""

import contextlib
import signal
import time
from collections.abc import Iterator

from undeterred import search
from undeterred.config import ExperimentConfig
from undeterred.errors import StorageError, UndeterredError
from undeterred.launch.local import Job, LocalExecutor
from undeterred.orchestration.attempt import Allotment, Ending, RunningAttempt
from undeterred.orchestration.machine import Machine
from undeterred.orchestration.observer import Observer
from undeterred.orchestration.recipe import Recipe
from undeterred.store.liveness import Process
from undeterred.store.records import Outcome
from undeterred.store.rows import State, TrialRow
from undeterred.store.store import Store

_TICK_SECONDS = 0.1
_INGEST_SECONDS = 0.5
_DEFAULT_PREEMPTION_SECONDS = 3600


def supervise(store: Store, experiment_id: int, observer: Observer) -> State:
    """Run an experiment until it ends or is paused. SIGINT, SIGTERM and SIGHUP pause it."""
    store.refresh()
    store.catalog.claim(experiment_id, Process.current())
    try:
        supervisor = _Supervisor(store, experiment_id, observer)
        with contextlib.closing(supervisor), _pausing_on_signals(supervisor):
            state = supervisor.run()
    except BaseException:
        # On a full disk this fails too, and falls to whoever opens the store next.
        with contextlib.suppress(StorageError):
            store.attempts.release(experiment_id, State.PAUSED)
        raise
    store.attempts.release(experiment_id, state)
    return state


class _Supervisor:
    def __init__(self, store: Store, experiment_id: int, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self._experiment = experiment = store.catalog.experiment(experiment_id)
        self._config = config = ExperimentConfig.model_validate(experiment.config)
        self._machine = machine = Machine.detect()
        ranks = config.resources.slots_per_trial
        if machine.gpus and ranks > len(machine.gpus):
            raise UndeterredError(f"A trial needs {ranks} GPUs, but {machine.slots} are visible.")
        sharers = len(machine.gpus) or max(ranks, 1)
        cores = (
            machine.cores if machine.gpus else min(machine.cores, experiment.slots or machine.cores)
        )
        assert experiment.snapshot is not None
        self._recipe = Recipe(
            store.home, config, experiment.snapshot, machine, max(cores // sharers, 1)
        )
        self._executor = LocalExecutor(self._recipe.environment, self._recipe.preload)
        self._running: dict[Job, RunningAttempt] = {}
        self._is_pausing = False
        self.interrupts = 0

    def run(self) -> State:
        self._create_trial()
        ingested = 0.0
        while True:
            self._obey()
            if not self._is_pausing and not self._running:
                for trial in self._store.catalog.trials(self._experiment.id, [State.QUEUED]):
                    self._start(trial)
            if not self._running:
                return self._final_state()
            for job in self._executor.wait(_TICK_SECONDS):
                attempt = self._running.pop(job)
                self._settle(attempt, attempt.judge())
            if time.monotonic() - ingested > _INGEST_SECONDS:
                self._store.inbox.ingest()
                self._observer.refresh()
                ingested = time.monotonic()

    def close(self) -> None:
        self._executor.close()

    def _create_trial(self) -> None:
        if not self._experiment.trial_count:
            seed = self._config.reproducibility.experiment_seed or 0
            hparams = search.sample(self._config.hyperparameters, seed, 0)
            self._store.catalog.add_trial(
                self._experiment.id, 0, hparams, search.trial_seed(seed, 0)
            )

    def _start(self, trial: TrialRow) -> None:
        count = self._config.resources.slots_per_trial
        allotment = Allotment(list(range(count)), self._machine.gpus[:count])
        attempt = RunningAttempt(
            self._store,
            self._executor,
            self._recipe,
            self._observer,
            self._experiment,
            trial,
            allotment,
        )
        self._running[attempt.job] = attempt

    def _obey(self) -> None:
        if self.interrupts and not self._is_pausing:
            self._is_pausing = True
            self._observer.notice("Pausing at the next checkpoint. Press Ctrl-C again not to wait.")
        timeout = self._config.preemption_timeout
        for attempt in self._running.values():
            if attempt.storage_error:
                raise attempt.storage_error
            if self._is_pausing:
                attempt.preempt(_DEFAULT_PREEMPTION_SECONDS if timeout is None else timeout)
            if self.interrupts > 1:
                attempt.kill()
            attempt.enforce_timeout()

    def _settle(self, attempt: RunningAttempt, ending: Ending) -> None:
        trial, restart = attempt.trial, False
        if ending.outcome in (Outcome.COMPLETED, Outcome.INVALID_HP):
            state = State.COMPLETED
        elif ending.outcome is Outcome.FAILED and trial.restarts < self._config.max_restarts:
            state, restart = State.QUEUED, True
            assert ending.error is not None
            self._observer.notice(
                f"Trial {trial.id} failed: {ending.error.splitlines()[-1]}\n"
                f"Restart {trial.restarts + 1} of {self._config.max_restarts}."
            )
        elif ending.outcome in (Outcome.FAILED, Outcome.REFUSED):
            state = State.ERROR
        else:
            state = State.QUEUED
        if ending.outcome is Outcome.DISK_FULL:
            raise StorageError(ending.error)
        self._store.attempts.end(
            attempt.row, ending.outcome, state, error=ending.error, counts_as_restart=restart
        )

    def _final_state(self) -> State:
        states = {trial.state for trial in self._store.catalog.trials(self._experiment.id)}
        if not all(state.is_final for state in states):
            return State.PAUSED
        return State.ERROR if states == {State.ERROR} else State.COMPLETED


@contextlib.contextmanager
def _pausing_on_signals(supervisor: _Supervisor) -> Iterator[None]:
    def interrupt(number: int, _: object) -> None:
        # A closing terminal sends more than one, and that is no sign of impatience.
        supervisor.interrupts += number == signal.SIGINT or not supervisor.interrupts

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup it is.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
