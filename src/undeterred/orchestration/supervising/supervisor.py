"""Run one experiment: start the searcher's trials as slots allow, and do as the user asks."""

import collections
import contextlib
import functools
import itertools
import signal
import time
from collections.abc import Callable, Iterable, Iterator

from undeterred.catalog.rows import WAITING_FOR, Request, State, TrialRow
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.config import ExperimentConfig
from undeterred.errors import CatalogUnreachable, StorageError, UndeterredError
from undeterred.harness import webhooks
from undeterred.journal import notes
from undeterred.journal.records import Outcome
from undeterred.link.supervisor_socket import SupervisorSocket
from undeterred.orchestration import executors
from undeterred.orchestration.executors.base import Executor
from undeterred.orchestration.executors.local import LocalExecutor
from undeterred.orchestration.executors.provider import ResourceRequest
from undeterred.orchestration.submitting import credentials
from undeterred.orchestration.supervising.attempt import AttemptResult, RunningAttempt
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.recovery import CheckpointVerifier, take_over
from undeterred.orchestration.supervising.search_driver import SearchDriver, SearcherFailed
from undeterred.orchestration.supervising.spec_builder import SpecBuilder
from undeterred.orchestration.supervising.stopping import Stopper
from undeterred.orchestration.supervising.webhooks import WebhookSender
from undeterred.system.importing import load_qualified
from undeterred.system.masking import Masker, remember
from undeterred.system.processes import Process

_TICK_SECONDS = 0.1
_REFRESH_SECONDS = 0.5
_DEFAULT_PREEMPTION_SECONDS = 3600
_MAX_MOVES_WITHOUT_PROGRESS = 10
# Of its time, the most that goes to retention, whose cost grows with the checkpoints that are kept.
_PRUNING_SHARE = 0.1
_FAILURES = (Outcome.FAILED, Outcome.REFUSED)
_FINAL_EVENTS = {
    State.COMPLETED: webhooks.FINISHED,
    State.ERROR: webhooks.FAILED,
    State.CANCELED: webhooks.CANCELED,
}
_UNFINISHED = [state for state in State if not state.is_final]


def _open_executor(store: Store, request: ResourceRequest, concurrent_trials: int) -> Executor:
    if request.experiment.executor is None:
        return LocalExecutor(request, concurrent_trials)
    from undeterred.orchestration.executors.cluster import ClusterExecutor

    provider = load_qualified(executors.provider_path(request.experiment.executor))
    return ClusterExecutor(store, request, provider)


def supervise(
    store: Store,
    experiment_id: int,
    observer: Observer,
    *,
    open_executor: Callable[[Store, ResourceRequest, int], Executor] = _open_executor,
    clock: Callable[[], float] = time.monotonic,
) -> State:
    """Run an experiment until it ends or is paused. SIGINT, SIGTERM and SIGHUP pause it.

    Args:
        store: The store that holds the experiment.
        experiment_id: The experiment to run.
        observer: Receives notices and the trials' output.
        open_executor: Makes the executor, given how many trials may run at once.
        clock: Gives the time in seconds for every timeout and grace period.
    """
    store.refresh()
    with _counting_interrupts() as interrupts:
        store.catalog.claim(experiment_id, Process.current())
        start = functools.partial(
            _Supervisor, store, experiment_id, observer, open_executor, clock, interrupts
        )
        try:
            state = _run_through_outages(store, start, observer, interrupts)
        except SearcherFailed as error:
            Supervision(store, experiment_id).record_error(f"The searcher failed:\n{error}")
            state = State.ERROR
        except BaseException as error:
            # On a full disk this fails too, and falls to whoever opens the store next.
            with contextlib.suppress(StorageError):
                cause = Masker().text(str(error) or repr(error))
                Supervision(store, experiment_id).record_error(cause)
                store.attempts.release(experiment_id, State.PAUSED)
            raise
        # Before the release, after which the experiment may be deleted or continued at any time.
        prune = functools.partial(store.retention.apply, experiment_id, has_ended=state.is_final)
        store.database.with_retries(prune)
        return store.database.with_retries(store.attempts.release, experiment_id, state)


def _run_through_outages(
    store: Store,
    start: Callable[[contextlib.ExitStack], "_Supervisor"],
    observer: Observer,
    interrupts: list[int],
) -> State:
    """Start afresh after each outage, as a transaction that was cut may have committed."""
    store.database.retries_outages = True
    store.database.keep_waiting = lambda: not interrupts
    while True:
        try:
            with contextlib.ExitStack() as stack:
                return start(stack).run()
        except CatalogUnreachable as error:
            if interrupts:
                raise
            observer.notice(f"{error} Trials will go on from their checkpoints once it is back.")
            store.database.wait_until_reachable(lambda: not interrupts)


class _Supervisor:
    """The loop of one experiment, and its policies for restarts, moves and pauses."""

    def __init__(
        self,
        store: Store,
        experiment_id: int,
        observer: Observer,
        open_executor: Callable[[Store, ResourceRequest, int], Executor],
        clock: Callable[[], float],
        interrupts: list[int],
        stack: contextlib.ExitStack,
    ) -> None:
        self._store = store
        self._observer = observer
        self._clock = clock
        self._interrupts = interrupts
        self._log = Supervision(store, experiment_id)
        self._experiment = experiment = store.catalog.experiment(experiment_id)
        secrets = credentials.for_trials(store, experiment)
        remember(secrets.texts)
        self._config = config = ExperimentConfig.model_validate(secrets.revealed(experiment.config))
        self._webhooks = stack.enter_context(contextlib.closing(WebhookSender(store, config)))
        take_over(store, experiment_id)
        self._driver = SearchDriver(store, experiment, config, secrets, stack, clock)
        search = self._driver.search
        self._most_running = search.max_concurrent
        if not config.resources.slots_per_trial and experiment.slots:
            self._most_running = min(self._most_running, experiment.slots)

        unfinished = store.catalog.trials(experiment_id, _UNFINISHED)
        self._status = WaitingStatus(store, self._log)
        if experiment.executor:
            self._status.clear_leftovers(unfinished)
        stack.callback(self._status.clear)

        together = min(self._most_running, search.planned_trials or 2**31)
        request = ResourceRequest(store.home, experiment, config, secrets)
        self._executor = open_executor(store, request, together)
        stack.callback(self._executor.close)
        best = functools.partial(store.results.best_validation, experiment_id)
        self._waiting = SupervisorSocket(self._executor.scratch / "supervisor", best)
        stack.callback(self._waiting.close)
        self._spec_builder = SpecBuilder(
            store.home, experiment, config, search, self._waiting.path, lambda: self._driver.secrets
        )

        self._stopper = Stopper(
            store, self._driver, self._spec_builder.code, self._spec_builder.runs_a_class, clock
        )
        self._verifier = CheckpointVerifier(store, observer)
        self._queue = collections.deque(trial.id for trial in unfinished)
        self._running: list[RunningAttempt] = []
        self._moves: collections.Counter[tuple[int, int | None]] = collections.Counter()
        self._to_kill: set[int] = set()
        self._revision = -1
        self._request: Request | None = None
        # Raised once the trials that still run have checkpointed.
        self._pause_error: UndeterredError | None = None
        self._refreshed = self._next_pruning = 0.0
        # Until one trial is past the startup hook, no other starts, and its failure ends them all.
        self._hook_has_worked = not self._spec_builder.needs_preparing
        # Set once the whole experiment is to end in error.
        self._has_failed = False

    def run(self) -> State:
        while True:
            with self._waiting.holding() as waiting:
                self._read_requests()
                for attempt in self._running:
                    self._stopper.observe(attempt)
                for attempt in [a for a in self._running if a.has_finished]:
                    self._running.remove(attempt)
                    self._finish_attempt(attempt)
                is_due = self._clock() - self._refreshed > _REFRESH_SECONDS
                if waiting or is_due:
                    self._store.ingester.ingest()
                if self._request not in (Request.CANCEL, Request.KILL):
                    trials = (attempt.trial for attempt in self._running)
                    self._queue += self._driver.advance([t for t in trials if t.id in waiting])
                    if self._driver.monitor.is_endless:
                        self._fail_for_missing_metric()
                for attempt in self._running:
                    self._stop_if_needed(attempt, has_new_results=is_due)
            self._start_what_fits()
            is_idle = not self._running and self._request not in (Request.CANCEL, Request.KILL)
            if is_idle and self._driver.monitor.has_failed(is_over=not self._queue):
                self._fail_for_missing_metric()
            if not self._running and (self._request or not self._queue):
                if self._pause_error:
                    raise self._pause_error
                return self._final_state()
            if is_due:
                self._refresh()
            self._executor.wait(_TICK_SECONDS, also=[self._waiting.fileno()])

    def _read_requests(self) -> None:
        if self._log.revision() != self._revision:
            self._experiment = experiment = self._store.catalog.experiment(self._experiment.id)
            self._revision = experiment.revision
            self._config = ExperimentConfig.model_validate(experiment.config)
            self._executor.follow(self._config)
            self._request = experiment.request or self._request
            unfinished = self._store.catalog.trials(experiment.id, _UNFINISHED)
            self._to_kill = {trial.id for trial in unfinished if trial.kill_requested}
            for trial in unfinished:
                if trial.kill_requested and trial.id in self._queue:
                    self._end_unstarted(trial, State.CANCELED)
        if self._interrupts and self._request is None:
            self._request = Request.PAUSE
            if self._running:
                self._observer.notice(
                    "Pausing at the next checkpoint. Press Ctrl-C again not to wait."
                )

    def _fail_for_missing_metric(self) -> None:
        self._log.record_error(self._driver.monitor.explain())
        self._has_failed, self._request, self._pause_error = True, Request.KILL, None

    def _stop_if_needed(self, attempt: RunningAttempt, has_new_results: bool) -> None:
        if attempt.storage_error:
            raise attempt.storage_error
        self._hook_has_worked |= attempt.is_prepared
        is_forced = self._request is Request.KILL or len(self._interrupts) > 1
        timeout = self._config.preemption_timeout
        timeout = _DEFAULT_PREEMPTION_SECONDS if timeout is None else timeout
        if is_forced or attempt.trial.id in self._to_kill:
            attempt.kill()
            return
        if self._driver.has_stopped(attempt.trial):
            self._stopper.stop(attempt, timeout, has_new_results)
        if self._request or attempt.must_move:
            attempt.preempt(timeout)

    def _start_what_fits(self) -> None:
        most = self._most_running if self._hook_has_worked else 1
        most = int(min(most, self._driver.monitor.most_running))
        while reservation := self._executor.reserve(
            0 if self._request else max(min(len(self._queue), most - len(self._running)), 0)
        ):
            self._status.clear()
            # No further back in the queue, or a serial search would run in another order.
            due = itertools.islice(self._queue, most - len(self._running))
            if (trial_id := next(filter(self._verifier.is_verified, due), None)) is None:
                reservation.release()
                return
            trial = self._store.catalog.trial(trial_id)
            if self._is_finished_already(trial):
                reservation.release()
                self._end_unstarted(trial, State.COMPLETED)
                self._queue += self._driver.advance()
                continue
            self._queue.remove(trial.id)
            attempt = RunningAttempt(
                self._store, self._spec_builder, self._observer, trial, reservation, self._clock
            )
            self._driver.note_start(trial, attempt.row.resumed_step or 0)
            self._running.append(attempt)

    def _is_finished_already(self, trial: TrialRow) -> bool:
        """Whether the searcher stopped it at a step that it has a checkpoint for, or at none."""
        if trial.stop_step is None or self._has_more_to_do(trial):
            return False
        saved = self._store.checkpoints.of_trial(trial.id)
        return (saved[-1].step if saved else 0) >= trial.stop_step

    def _has_more_to_do(self, trial: TrialRow) -> bool:
        """Whether a script at full length may yet save and test, which only its exit rules out."""
        return not self._spec_builder.runs_a_class and self._driver.is_at_full_length(trial)

    def _end_unstarted(self, trial: TrialRow, state: State) -> None:
        self._queue.remove(trial.id)
        self._log.end_trial(trial.id, state)
        self._driver.note_exit(trial, state, None)
        self._store.retention.apply(self._experiment.id, trial.id)
        self._webhooks.send(trial.id, _FINAL_EVENTS[state])

    def _finish_attempt(self, attempt: RunningAttempt) -> None:
        trial, result = attempt.trial, attempt.result()
        attempt.reservation.release()
        if result.outcome is Outcome.DISK_FULL:
            self._webhooks.send(trial.id, webhooks.PAUSED, result.error, attempt.notes)
            raise StorageError(result.error)
        self._hook_has_worked |= attempt.is_prepared
        if result.outcome is Outcome.FAILED and not self._hook_has_worked:
            self._has_failed, self._request = True, Request.KILL
        if result.outcome is Outcome.COMPLETED and self._driver.has_stopped(trial):
            self._stopper.note_completion()
        state = self._state_after(attempt, result)
        if attempt.refusal:  # Or that node would fail a whole search, one trial after another.
            self._pause_because(attempt.refusal)
        event = self._event_after(result, state)
        restarts = event == webhooks.RETRYING
        self._store.attempts.end(
            attempt.row, result.outcome, state, error=result.error, counts_as_restart=restarts
        )
        if not attempt.refusal and result.outcome in _FAILURES and result.error:
            last_line = result.error.splitlines()[-1]
            restart_line = f"Restart {trial.restarts + 1} of {self._config.max_restarts}."
            self._observer.notice(
                f"Trial {trial.id} failed: {last_line}" + f"\n{restart_line}" * restarts
            )
        if state.is_final:
            self._driver.monitor.check_ended(trial)
            self._driver.note_exit(trial, state, result.outcome)
            self._store.retention.apply(self._experiment.id, trial.id)
        else:
            self._queue.appendleft(trial.id)
            if not self._request and (result.outcome is Outcome.LOST or attempt.must_move):
                self._count_move(attempt, result.error or "Its node is about to be taken away.")
                event = self._event_after(result, state)
        self._webhooks.send(trial.id, event, result.error, attempt.notes)

    def _event_after(self, result: AttemptResult, state: State) -> str | None:
        """Return the webhook event for an attempt's end, or None if the trial only changes node."""
        if state.is_final:
            return _FINAL_EVENTS[state]
        has_failed = result.outcome is Outcome.FAILED
        if self._request in (Request.CANCEL, Request.KILL):
            return webhooks.FAILED if has_failed else webhooks.CANCELED
        if has_failed:
            return webhooks.RETRYING
        return webhooks.PAUSED if self._request else None

    def _count_move(self, attempt: RunningAttempt, cause: str) -> None:
        """Count a change of node. It costs no restart, but too many in a row pause the search."""
        trial_id, start = attempt.trial.id, attempt.row.resumed_step
        self._moves[trial_id, start] += 1
        if self._moves[trial_id, start] > _MAX_MOVES_WITHOUT_PROGRESS:
            self._pause_because(
                f"Trial {trial_id} keeps losing its node before it reaches a checkpoint. {cause}"
            )
        else:
            self._observer.notice(f"Trial {trial_id} will go on from its last checkpoint. {cause}")

    def _pause_because(self, cause: str) -> None:
        if self._request is None:
            self._request, self._pause_error = Request.PAUSE, UndeterredError(cause)

    def _state_after(self, attempt: RunningAttempt, result: AttemptResult) -> State:
        trial = attempt.trial
        if result.outcome in (Outcome.COMPLETED, Outcome.INVALID_HP):
            return State.COMPLETED
        if trial.id in self._to_kill:
            return State.CANCELED
        if attempt.refusal:
            return State.QUEUED
        if result.outcome in _FAILURES:
            may_restart = result.outcome is Outcome.FAILED and not (
                attempt.forbids_restarts or self._has_failed
            )
            has_restarts = trial.restarts < self._config.max_restarts
            if not (may_restart and has_restarts):
                return State.ERROR
            is_done = self._is_finished_already(self._store.catalog.trial(trial.id))
            return State.COMPLETED if is_done else State.QUEUED
        is_pausing = self._request is not None or attempt.must_move
        has_ignored_stop = attempt.has_timed_out and not (
            is_pausing and self._has_more_to_do(trial)
        )
        was_cut_short = result.outcome in (Outcome.KILLED, Outcome.LOST) and not has_ignored_stop
        is_done = self._driver.has_stopped(trial) and not was_cut_short
        return State.COMPLETED if is_done else State.QUEUED

    def _refresh(self) -> None:
        if (began := self._clock()) > self._next_pruning:
            for attempt in self._running:
                self._store.retention.apply(self._experiment.id, attempt.trial.id)
            self._next_pruning = began + (self._clock() - began) / _PRUNING_SHARE
        for attempt in self._running:
            asks = self._spec_builder.runs_a_class or notes.ASKS in attempt.notes
            self._driver.monitor.check_running(attempt.trial, asks)
        if not (self._queue and (reason := self._executor.waiting_for)):
            self._status.clear()
        elif self._status.show(self._queue[0], reason) and not self._running:
            self._observer.notice(f"Waiting for {reason}.")
        self._observer.refresh(waiting_for=[] if self._running else self._executor.held_by)
        self._refreshed = self._clock()

    def _final_state(self) -> State:
        if self._has_failed:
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
        # A closing terminal sends more than one signal, which must not count as a second Ctrl-C.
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


class WaitingStatus:
    """Shows why a cluster keeps the next trial waiting as its status, then restores the old one."""

    def __init__(self, store: Store, log: Supervision) -> None:
        self._catalog = store.catalog
        self._log = log
        self._covered: TrialRow | None = None
        self._reason: str | None = None

    def clear_leftovers(self, trials: Iterable[TrialRow]) -> None:
        """Clear the statuses left by a supervisor that was killed, or cut off from its catalog."""
        for trial in trials:
            if trial.status and trial.status.startswith(WAITING_FOR):
                self._log.set_status(trial.id, None)

    def show(self, trial_id: int, reason: str) -> bool:
        """Show a reason, and return whether it is new."""
        if self._covered is None or self._covered.id != trial_id:
            self.clear()
            self._covered = self._catalog.trial(trial_id)
        if is_news := reason != self._reason:
            self._log.set_status(trial_id, WAITING_FOR + reason)
            self._reason = reason
        return is_news

    def clear(self) -> None:
        if self._covered is not None:
            self._log.set_status(self._covered.id, self._covered.status)
            self._covered = self._reason = None
