"""One attempt, as its supervisor sees it: start it, log its output, and decide its outcome."""

import itertools
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from undeterred.catalog.results.environments import Change, ChangeTracker, describe_changes
from undeterred.catalog.rows import AttemptRow, TrialRow
from undeterred.catalog.store import Store
from undeterred.errors import StorageError
from undeterred.journal import notes
from undeterred.journal.files import Journal
from undeterred.journal.records import LogLines, Outcome, Packages, Provenance, Status
from undeterred.launch import exits
from undeterred.launch.output import untagged
from undeterred.orchestration.executors import messages
from undeterred.orchestration.executors.base import Reservation
from undeterred.orchestration.supervising.observer import Observer
from undeterred.orchestration.supervising.spec_builder import SpecBuilder
from undeterred.storage.files import vacate
from undeterred.system.disk import writing_to
from undeterred.system.home import Home

_NOT_PREPARED = "The startup hook, or building the environment for it, did not finish."


@dataclass(frozen=True)
class AttemptResult:
    outcome: Outcome
    error: str | None = None


class RunningAttempt:
    """An attempt that has been started on a reservation. Creating one starts it."""

    def __init__(
        self,
        store: Store,
        spec_builder: SpecBuilder,
        observer: Observer,
        trial: TrialRow,
        reservation: Reservation,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._spec_builder = spec_builder
        self._observer = observer
        self._clock = clock
        self.trial = trial
        self.reservation = reservation
        self.is_prepared = self.has_timed_out = self.forbids_restarts = False
        # Whether one of its nodes is about to be taken away.
        self.must_move = False
        # What its processes have left for their node, as `journal.notes` describes it.
        self.notes: dict[str, bytes] = {}
        self._was_preempted = self._was_terminated = self._was_killed = False
        self._kill_at = math.inf
        self._stderr_tail = exits.StderrTail()
        self._finished: messages.Finished | None = None
        self.storage_error: StorageError | None = None

        self.row = store.attempts.start(trial.id, threads=spec_builder.threads(reservation))
        _vacate_folder(store.home, self.row)
        self._changes = ChangeTracker(
            store.attempts.of_trial(trial.id)[:-1] if self.row.number > 1 else ()
        )
        self._journal = Journal(store.home.journals, self.row.uuid)
        command = spec_builder.command(trial, self.row, reservation)
        self._spec = command.spec
        reservation.start(command, self.row, self._on_event)

    @property
    def has_finished(self) -> bool:
        return self._finished is not None

    @property
    def refusal(self) -> str | None:
        """The reason why its node could not start it, if any."""
        return self._finished.refusal if self._finished else None

    def preempt(self, timeout: float) -> None:
        """Ask the trial to checkpoint and exit. A call after the timeout kills it."""
        is_overdue = self._clock() > self._kill_at
        self._kill_at = min(self._kill_at, self._clock() + timeout)
        if not self._was_preempted:
            self._was_preempted = True
            with writing_to(self._spec.folder):  # The store answers every node from this one.
                self._spec.preemption_flag.touch()
            self.reservation.preempt()
        elif is_overdue and not self._was_killed:
            limit = "its grace period" if self._was_terminated else "preemption_timeout"
            self._log(f"WARNING: The trial is killed, as it did not stop within {limit}.")
            self.has_timed_out = True
            self.kill()

    def terminate(self, grace: float) -> None:
        """Send SIGTERM for the searcher. A call after the grace period kills the trial."""
        if not self._was_terminated and not self.has_finished:
            self._was_terminated = True
            self._log(
                "The searcher has stopped this trial. It is sent SIGTERM, as it has not asked "
                f"should_stop() or should_preempt(), and has {grace:g} seconds to exit."
            )
            self.reservation.terminate()
        self.preempt(grace)

    def kill(self) -> None:
        if not self._was_killed and not self.has_finished:
            self._was_killed = True
            self.reservation.kill()

    def result(self) -> AttemptResult:
        """Decide and log the outcome of the attempt, which must have finished."""
        finished = self._finished
        assert finished is not None
        account = self._store.attempts.account(self.row)
        failure = exits.cause(finished.exits)
        result = AttemptResult(Outcome.KILLED if self._was_killed else Outcome.COMPLETED)
        if finished.loss or (self.must_move and failure and failure.status < 0):
            result = AttemptResult(Outcome.LOST, finished.loss or "Its node was taken away.")
            self._log(f"WARNING: {result.error}")
        elif finished.refusal:
            result = AttemptResult(Outcome.REFUSED, finished.refusal)
            self._log(f"ERROR: {finished.refusal}")
        elif not self.is_prepared and not self._was_killed:
            cause = self._stderr_tail.explain(failure or exits.Exit(None, 0))
            result = AttemptResult(Outcome.FAILED, f"{_NOT_PREPARED}\n{cause}")
            self._log(f"ERROR: {_NOT_PREPARED}")
        elif account.outcome is Outcome.INVALID_HP:
            result = AttemptResult(Outcome.INVALID_HP, account.error)
            self._log(f"WARNING: {account.error}")
        elif account.outcome is Outcome.REFUSED and account.error and not failure:
            # Found in an exit handler, which cannot change the status.
            result = AttemptResult(Outcome.REFUSED, account.error)
            self._log(f"ERROR: {account.error}")
        elif self._was_terminated:  # Scripts answer SIGTERM with any status, or any error.
            result = AttemptResult(Outcome.PREEMPTED)
        elif failure and account.outcome and account.error and account.outcome_time != math.inf:
            result = AttemptResult(account.outcome, account.error)
            # A script has printed its own traceback.
            self._log(f"ERROR: {account.error if self._spec_builder.runs_a_class else failure}")
        elif failure:
            result = AttemptResult(Outcome.FAILED, self._stderr_tail.explain(failure))
            self._log(f"ERROR: {failure}")
        elif not self._was_killed and (hidden := self._hidden_failure()):
            result = AttemptResult(Outcome.FAILED, hidden)
            if account.outcome and account.error:
                result = AttemptResult(account.outcome, account.error)
            self._log(f"ERROR: {hidden}")
        elif account.outcome is Outcome.PREEMPTED and self._was_preempted:
            result = AttemptResult(Outcome.PREEMPTED)
        self._journal.close()
        return result

    def _hidden_failure(self) -> str | None:
        """Describe a failure of the last script to open the run, if a shell has overlooked it."""
        last = max((name for name in self.notes if name.startswith(notes.EXIT)), default=None)
        if last is None:
            return None
        script, status = last.partition(".")[2], next(reversed(self.notes[last]), None)
        if status == 0 or not self._spec_builder.code.overlooks(script, status):
            return None
        how = "was killed" if status is None else f"exited with status {status}"
        return (
            f"The script {script} {how}, though its entrypoint exited with status 0. "
            "If that is no failure, write `|| true` after its command."
        )

    def _on_event(self, event: messages.Event) -> None:
        match event:
            case messages.Printed():
                self._on_output(event)
            case messages.Started(processes, machine):
                self._store.attempts.record_processes(self.row, processes)
                counts = {"ranks": max(len(self._spec.slots), 1), "threads": self._spec.threads}
                known = {"machine": machine | counts}
                self._journal.append(Provenance({**known, "hparams": self.trial.hparams}))
                self._warn_of(self._changes.take(known, None))
            case messages.Prepared(packages) if not self.is_prepared:
                self.is_prepared = True
                self._journal.append(Packages(packages))
                self._warn_of(self._changes.take(None, packages))
            case messages.Noted(left):
                self.notes |= left
            case messages.Measured(use):
                self._journal.append(use)
            case messages.Draining():
                self.must_move = True
            case messages.Finished():
                self._finished = event

    def _warn_of(self, changes: list[Change]) -> None:
        if changes:
            warning = (
                f"Trial {self.trial.id} resumes in a changed environment, so its results may "
                f"change too: {describe_changes(changes)}."
            )
            # Not through `_log`, as a log policy is about what the trial itself prints.
            self._journal.append(LogLines(time.time(), None, "stderr", [f"WARNING: {warning}"]))
            self._observer.notice(warning)

    def _log(self, text: str) -> None:
        self._record_lines(None, "stderr", text.splitlines())

    def _record_lines(self, rank: int | None, stream: str, lines: list[str]) -> None:
        self._journal.append(LogLines(time.time(), rank, stream, lines))
        for policy in self._spec_builder.log_policies:
            if policy.pattern and any(re.search(policy.pattern, line) for line in lines):
                self.forbids_restarts |= policy.action == "cancel_retries"
                self._journal.append(Status(policy.name or f"log matched {policy.pattern}"))

    def _on_output(self, printed: messages.Printed) -> None:
        is_parallel = len(self._spec.slots) > 1
        for tag, group in itertools.groupby(map(untagged, printed.lines), key=lambda line: line[0]):
            rank = printed.rank if tag is None else tag
            texts = [text for _, text in group]
            self._stderr_tail.keep(printed.rank, printed.stream, texts)
            self._observer.output(self.trial.id, rank if is_parallel else None, texts)
            try:
                self._record_lines(
                    0 if rank is None and not is_parallel else rank, printed.stream, texts
                )
            except StorageError as error:
                self.storage_error = error


def _vacate_folder(home: Home, attempt: AttemptRow) -> None:
    """Move aside a folder left by attempts that a restored catalog has forgotten."""
    folder = home.attempt(attempt.trial_id, attempt.number)
    if folder.exists():
        vacate(folder if attempt.number > 1 else home.trial(attempt.trial_id))
