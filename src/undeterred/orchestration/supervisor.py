"""Run one experiment: start the searcher's trials as slots allow, and do as the user asks."""

import collections
import contextlib
import functools
import signal
import time
from collections.abc import Iterator

from undeterred.config import ExperimentConfig
from undeterred.errors import StorageError, UndeterredError
from undeterred.launch.local import Job, LocalExecutor
from undeterred.orchestration.attempt import Ending, RunningAttempt
from undeterred.orchestration.machine import Machine
from undeterred.orchestration.observer import Observer
from undeterred.orchestration.recipe import Recipe
from undeterred.orchestration.search_driver import SearchDriver, SearcherFailed
from undeterred.orchestration.slots import SlotQueue
from undeterred.orchestration.survivors import end_survivors
from undeterred.orchestration.waiting_room import WaitingRoom
from undeterred.store.liveness import Process
from undeterred.store.records import Outcome
from undeterred.store.rows import Request, State, TrialRow
from undeterred.store.store import Store
from undeterred.store.supervision import Supervision

_TICK_SECONDS = 0.1
_REFRESH_SECONDS = 0.5
_DEFAULT_PREEMPTION_SECONDS = 3600
_UNFINISHED = [state for state in State if not state.is_final]


def supervise(store: Store, experiment_id: int, observer: Observer) -> State:
    """Run an experiment until it ends or is paused. SIGINT, SIGTERM and SIGHUP pause it."""
    store.refresh()
    with _counting_interrupts() as interrupts:
        store.catalog.claim(experiment_id, Process.current())
        try:
            with contextlib.ExitStack() as stack:
                state = _Supervisor(store, experiment_id, observer, interrupts, stack).run()
        except SearcherFailed as error:
            Supervision(store, experiment_id).record_error(f"The searcher failed:\n{error}")
            state = State.ERROR
        except BaseException as error:
            # On a full disk this fails too, and falls to whoever opens the store next.
            with contextlib.suppress(StorageError):
                Supervision(store, experiment_id).record_error(str(error) or repr(error))
                store.attempts.release(experiment_id, State.PAUSED)
            raise
        store.retention.apply(experiment_id)
        return store.attempts.release(experiment_id, state)


class _Supervisor:
    def __init__(
        self,
        store: Store,
        experiment_id: int,
        observer: Observer,
        interrupts: list[int],
        stack: contextlib.ExitStack,
    ) -> None:
        self._store = store
        self._observer = observer
        self._interrupts = interrupts
        self._log = Supervision(store, experiment_id)
        self._machine = machine = Machine.detect()
        self._experiment = experiment = store.catalog.experiment(experiment_id)
        self._config = config = ExperimentConfig.model_validate(experiment.config)
        terms = machine.terms(config, experiment.slots)
        if terms.slots_per_trial > terms.most:
            raise UndeterredError(
                f"A trial needs {terms.slots_per_trial} slots, but only {terms.most} can be had."
            )
        end_survivors(store, experiment_id)
        self._driver = SearchDriver(store, experiment, config, stack)
        search = self._driver.search
        self._most_running = search.max_concurrent
        if not terms.slots_per_trial and experiment.slots:
            self._most_running = min(self._most_running, experiment.slots)
        threads = machine.threads(terms, min(self._most_running, search.planned_trials or 2**31))
        self._recipe = Recipe(store.home, experiment, config, machine, threads, search)

        # The slots are given back last, once nothing runs on them.
        self._slots = SlotQueue(f"experiment {experiment_id}", terms)
        stack.callback(self._slots.close)
        self._executor = LocalExecutor(self._recipe.environment, self._recipe.preload)
        stack.callback(self._executor.close)
        best = functools.partial(store.results.best_validation, experiment_id)
        self._waiting = WaitingRoom(self._executor.scratch / "supervisor", best)
        stack.callback(self._waiting.close)
        self._recipe.supervisor_socket = self._waiting.path

        self._queue = collections.deque(
            t.id for t in store.catalog.trials(experiment_id, _UNFINISHED)
        )
        self._running: dict[Job, RunningAttempt] = {}
        self._doomed: set[int] = set()
        self._revision = -1
        self._request: Request | None = None
        self._refreshed = 0.0
        # Until one trial is past the startup hook, no other starts, and its failure ends them all.
        self._hook_has_worked = self._recipe.layer is None
        self._hook_has_failed = False

    def run(self) -> State:
        ended: list[Job] = []
        while True:
            with self._waiting.holding() as waiting:
                self._read_requests()
                for job in ended:
                    self._settle(self._running.pop(job))
                is_due = time.monotonic() - self._refreshed > _REFRESH_SECONDS
                if waiting or is_due:
                    self._store.inbox.ingest()
                if self._request not in (Request.CANCEL, Request.KILL):
                    trials = (attempt.trial for attempt in self._running.values())
                    self._queue += self._driver.advance([t for t in trials if t.id in waiting])
                for attempt in self._running.values():
                    self._steer(attempt)
            self._start_what_fits()
            if not self._running and (self._request or not self._queue):
                return self._final_state()
            if is_due:
                self._refresh()
            ended = self._executor.wait(_TICK_SECONDS, also=[self._waiting.fileno()])

    def _read_requests(self) -> None:
        if self._log.revision() != self._revision:
            self._experiment = experiment = self._store.catalog.experiment(self._experiment.id)
            self._revision = experiment.revision
            self._config = ExperimentConfig.model_validate(experiment.config)
            self._slots.set_terms(self._machine.terms(self._config, experiment.slots))
            self._request = experiment.request or self._request
            unfinished = self._store.catalog.trials(experiment.id, _UNFINISHED)
            self._doomed = {trial.id for trial in unfinished if trial.kill_requested}
            for trial in unfinished:
                if trial.kill_requested and trial.id in self._queue:
                    self._end_unstarted(trial, State.CANCELED)
        if self._interrupts and self._request is None:
            self._request = Request.PAUSE
            if self._running:
                self._observer.notice(
                    "Pausing at the next checkpoint. Press Ctrl-C again not to wait."
                )

    def _steer(self, attempt: RunningAttempt) -> None:
        if attempt.storage_error:
            raise attempt.storage_error
        self._hook_has_worked |= attempt.is_prepared()
        is_impatient = self._request is Request.KILL or len(self._interrupts) > 1
        if is_impatient or attempt.trial.id in self._doomed:
            attempt.kill()
        elif self._request or self._driver.has_stopped(attempt.trial):
            timeout = self._config.preemption_timeout
            attempt.preempt(_DEFAULT_PREEMPTION_SECONDS if timeout is None else timeout)

    def _start_what_fits(self) -> None:
        most = self._most_running if self._hook_has_worked else 1
        while self._queue and not self._request and len(self._running) < most:
            if (slots := self._slots.try_to_take()) is None:
                return
            trial = self._store.catalog.trial(self._queue[0])
            if self._is_finished_already(trial):
                self._slots.give_back(slots)
                self._end_unstarted(trial, State.COMPLETED)
                self._queue += self._driver.advance()
                continue
            self._queue.popleft()
            attempt = RunningAttempt(
                self._store, self._executor, self._recipe, self._observer, trial, slots
            )
            self._driver.note_start(trial, attempt.row.resumed_step or 0)
            self._running[attempt.job] = attempt
        self._slots.stop_waiting()

    def _is_finished_already(self, trial: TrialRow) -> bool:
        """Whether the searcher stopped it at a step that it has a checkpoint for, or at none."""
        if trial.stop_step is None:
            return False
        saved = self._store.checkpoints.of_trial(trial.id)
        return (saved[-1].step if saved else 0) >= trial.stop_step

    def _end_unstarted(self, trial: TrialRow, state: State) -> None:
        self._queue.remove(trial.id)
        self._log.end_trial(trial.id, state)
        self._driver.note_exit(trial, state, None)

    def _settle(self, attempt: RunningAttempt) -> None:
        trial, ending = attempt.trial, attempt.judge()
        self._slots.give_back(attempt.slots)
        if ending.outcome is Outcome.DISK_FULL:
            raise StorageError(ending.error)
        self._hook_has_worked |= attempt.is_prepared()
        if ending.outcome is Outcome.FAILED and not self._hook_has_worked:
            self._hook_has_failed, self._request = True, Request.KILL
        state = self._state_after(attempt, ending)
        restarts = state is State.QUEUED and ending.outcome is Outcome.FAILED
        self._store.attempts.end(
            attempt.row, ending.outcome, state, error=ending.error, counts_as_restart=restarts
        )
        if ending.outcome in (Outcome.FAILED, Outcome.REFUSED) and ending.error:
            last_line = ending.error.splitlines()[-1]
            sequel = f"Restart {trial.restarts + 1} of {self._config.max_restarts}."
            self._observer.notice(
                f"Trial {trial.id} failed: {last_line}" + f"\n{sequel}" * restarts
            )
        if state.is_final:
            self._driver.note_exit(trial, state, ending.outcome)
            self._store.retention.apply(self._experiment.id, trial.id)
        else:
            self._queue.appendleft(trial.id)

    def _state_after(self, attempt: RunningAttempt, ending: Ending) -> State:
        trial = attempt.trial
        if ending.outcome in (Outcome.COMPLETED, Outcome.INVALID_HP):
            return State.COMPLETED
        if trial.id in self._doomed:
            return State.CANCELED
        if ending.outcome in (Outcome.FAILED, Outcome.REFUSED):
            may_restart = ending.outcome is Outcome.FAILED and not (
                attempt.forbids_restarts or self._hook_has_failed
            )
            has_restarts = trial.restarts < self._config.max_restarts
            return State.QUEUED if may_restart and has_restarts else State.ERROR
        was_cut_short = ending.outcome is Outcome.KILLED and not attempt.has_overstayed
        is_done = self._driver.has_stopped(trial) and not was_cut_short
        return State.COMPLETED if is_done else State.QUEUED

    def _refresh(self) -> None:
        for attempt in self._running.values():
            self._store.retention.apply(self._experiment.id, attempt.trial.id)
        self._slots.keep_fresh()
        self._observer.refresh(waiting_for=[] if self._running else self._slots.waiting_for)
        self._refreshed = time.monotonic()

    def _final_state(self) -> State:
        if self._hook_has_failed:
            return State.ERROR
        if self._request in (Request.CANCEL, Request.KILL):
            return State.CANCELED
        states = self._log.count_trials()
        if self._queue:
            return State.PAUSED
        return next(
            (s for s in (State.COMPLETED, State.ERROR, State.CANCELED) if s in states),
            State.COMPLETED,
        )


@contextlib.contextmanager
def _counting_interrupts() -> Iterator[list[int]]:
    interrupts: list[int] = []

    def note(number: int, _: object) -> None:
        # A closing terminal sends more than one signal, and that is no sign of impatience.
        if number == signal.SIGINT or not interrupts:
            interrupts.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup it is.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield interrupts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
