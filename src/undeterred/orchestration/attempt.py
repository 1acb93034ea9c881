"""One attempt, as its supervisor sees it: start it, keep its output, and judge how it ended."""

import itertools
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from undeterred.core._profiler import profiled_flag
from undeterred.errors import StorageError
from undeterred.launch import exits
from undeterred.launch.local import Launch, LocalExecutor
from undeterred.launch.output import untagged
from undeterred.orchestration.observer import Observer
from undeterred.orchestration.recipe import Recipe
from undeterred.store.disk import writing_to
from undeterred.store.journal import Journal
from undeterred.store.liveness import Process
from undeterred.store.records import LogLines, Outcome, Packages, Provenance, Scalars, Status
from undeterred.store.rows import TrialRow
from undeterred.store.store import Store
from undeterred.tracking.capture import resources

_NOT_PREPARED = "The startup hook, or building the environment for it, did not finish."
# A shorter attempt is not measured, so that a search of many quick trials pays nothing.
_UNMEASURED_SECONDS = 9


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    error: str | None = None


class RunningAttempt:
    def __init__(
        self,
        store: Store,
        executor: LocalExecutor,
        recipe: Recipe,
        observer: Observer,
        trial: TrialRow,
        slots: Sequence[str],
    ) -> None:
        self._store = store
        self._executor = executor
        self._recipe = recipe
        self._observer = observer
        self.trial = trial
        self.slots = slots
        self._is_prepared = self.has_overstayed = self.forbids_restarts = False
        self._kill_at = math.inf
        self._last_words = exits.LastWords()
        self._monitor: resources.Monitor | None = None
        self.storage_error: StorageError | None = None

        self.row = store.attempts.start(trial.id, threads=recipe.threads)
        self._journal = Journal(store.home.journals, self.row.uuid)
        self._spec = recipe.spec(trial, self.row, slots)
        launch = Launch(
            argv=recipe.argv(self._spec),
            cwd=recipe.working_folder(self._spec),
            environments=recipe.environments(self._spec, trial),
            warm=recipe.is_warm,
            on_output=self._take_output,
            on_started=self._note_start,
        )
        self._journal.append(Provenance({"machine": recipe.machine_facts(self._spec)}))
        self.job = executor.start(launch)

    def is_prepared(self) -> bool:
        """Whether it is past its startup hook. Its packages are recorded when it first is."""
        if not self._is_prepared and (not self._recipe.layer or self._spec.prepared_flag.exists()):
            self._is_prepared = True
            self._journal.append(Packages(self._recipe.packages))
        return self._is_prepared

    def preempt(self, timeout: float) -> None:
        """Ask the trial to checkpoint and exit. A call after the timeout kills it."""
        if self._kill_at == math.inf:
            self._kill_at = time.monotonic() + timeout
            with writing_to(self._spec.folder):
                self._spec.preemption_flag.touch()
        elif time.monotonic() > self._kill_at and not self.job.was_killed:
            self._log("WARNING: The trial is killed, as it did not stop within preemption_timeout.")
            self.has_overstayed = True
            self.kill()

    def kill(self) -> None:
        self._executor.kill(self.job)

    def judge(self) -> Ending:
        """Call this once its job has ended."""
        if self._monitor is not None:
            self._monitor.stop()
        is_prepared = self.is_prepared()
        account = self._store.attempts.account(self.row)
        failure = exits.cause(self.job.exits)
        ending = Ending(Outcome.KILLED if self.job.was_killed else Outcome.COMPLETED)
        if not is_prepared and not self.job.was_killed:
            cause = self._last_words.explain(failure or exits.Exit(None, 0))
            ending = Ending(Outcome.FAILED, f"{_NOT_PREPARED}\n{cause}")
            self._log(f"ERROR: {_NOT_PREPARED}")
        elif account.outcome is Outcome.INVALID_HP:
            ending = Ending(Outcome.INVALID_HP, account.error)
            self._log(f"WARNING: {account.error}")
        elif failure and account.outcome and account.error and account.outcome_time != math.inf:
            ending = Ending(account.outcome, account.error)
            # A script has printed its own traceback.
            self._log(f"ERROR: {account.error if self._recipe.runs_a_class else failure}")
        elif failure:
            ending = Ending(Outcome.FAILED, self._last_words.explain(failure))
            self._log(f"ERROR: {failure}")
        elif account.outcome is Outcome.PREEMPTED and self._kill_at != math.inf:
            ending = Ending(Outcome.PREEMPTED)
        self._journal.close()
        return ending

    def _note_start(self, processes: list[Process]) -> None:
        self._store.attempts.record_processes(self.row, processes)
        pids, spec = [process.pid for process in processes], self._spec
        self._monitor = resources.Monitor(
            self._keep_resource_use,
            lambda: resources.Meter(pids, spec.gpu_uuids, spec.home),
            resources.SECONDS_BETWEEN_REPORTS,
            first_step=0 if spec.number == 1 else round(time.time() - self.trial.created),
            delay=_UNMEASURED_SECONDS,
            first_interval=1,
        )

    def _keep_resource_use(self, use: Scalars) -> None:
        if not profiled_flag(self._spec).exists():
            self._journal.append(use)

    def _log(self, text: str) -> None:
        self._keep(None, "stderr", text.splitlines())

    def _keep(self, rank: int | None, stream: str, lines: list[str]) -> None:
        self._journal.append(LogLines(time.time(), rank, stream, lines))
        for policy in self._recipe.log_policies:
            if policy.pattern and any(re.search(policy.pattern, line) for line in lines):
                self.forbids_restarts |= policy.action == "cancel_retries"
                self._journal.append(Status(policy.name or f"log matched {policy.pattern}"))

    def _take_output(self, source: tuple[int | None, str], lines: Sequence[str]) -> None:
        own_rank, stream = source
        is_parallel = len(self.slots) > 1
        for tag, group in itertools.groupby(map(untagged, lines), key=lambda line: line[0]):
            rank = own_rank if tag is None else tag
            texts = [self._recipe.masker.text(text) for _, text in group]
            self._last_words.keep(own_rank, stream, texts)
            self._observer.output(self.trial.id, rank if is_parallel else None, texts)
            try:
                self._keep(0 if rank is None and not is_parallel else rank, stream, texts)
            except StorageError as error:
                self.storage_error = error
