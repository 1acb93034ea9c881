"""Get ready to resume: clean up after a dead supervisor, and verify each trial's checkpoint."""

import threading
from collections.abc import Sequence
from concurrent import futures

from undeterred.catalog.results import integrity
from undeterred.catalog.results.integrity import Damage
from undeterred.catalog.rows import CheckpointRow, State
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.journal.records import Outcome
from undeterred.launch import orphans
from undeterred.orchestration.supervising.observer import Observer
from undeterred.storage import private_files
from undeterred.system.processes import Process

_MOST_AT_ONCE = 4
# Enough for a small checkpoint, whose trial then keeps its turn for the slots.
_INLINE_WAIT_SECONDS = 0.1


def take_over(store: Store, experiment_id: int) -> None:
    """Close what an earlier supervisor left open, and complete the trials that had finished."""
    log = Supervision(store, experiment_id)
    for attempt in log.open_attempts():
        error = store.attempts.account(attempt).error
        store.attempts.end(attempt, Outcome.LOST, State.QUEUED, error=error)
    kill_orphans(store, experiment_id)
    store.ingester.ingest()
    log.complete_finished()


def kill_orphans(store: Store, experiment_id: int) -> None:
    """End the processes that outlived their supervisor and were not ended by its fork server."""
    for attempt in store.attempts.unrevoked(experiment_id, Outcome.LOST):
        for process in filter(Process.runs_here, attempt.processes):
            orphans.kill_group(process.pid)
        orphans.kill_descendants(str(store.home.attempt_spec(attempt.trial_id, attempt.number)))
        own = store.home.attempt(attempt.trial_id, attempt.number).glob("work*")
        for folder in (store.home.trial(attempt.trial_id) / "work", *own):
            private_files.take_away(folder)


class CheckpointVerifier:
    """Checks the checkpoint that a trial is about to resume from, without holding up others.

    It runs beside the store, so a trial gets a sound checkpoint wherever it is placed.
    """

    def __init__(self, store: Store, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self._checks: dict[int, futures.Future[list[Damage]]] = {}

    def is_verified(self, trial_id: int) -> bool:
        """Start or poll a trial's check. Once this is true, its damaged checkpoints are marked."""
        if trial_id not in self._checks:
            if sum(not check.done() for check in self._checks.values()) >= _MOST_AT_ONCE:
                return False
            if not (saved := self._store.checkpoints.of_trial(trial_id)):
                return True
            self._checks[trial_id] = self._start_check(saved)
            futures.wait([self._checks[trial_id]], _INLINE_WAIT_SECONDS)
        if not self._checks[trial_id].done():
            return False
        try:
            damaged = self._checks.pop(trial_id).result()
        except UndeterredError as error:  # The trial may fare better, on its node or by waiting.
            self._observer.notice(f"Trial {trial_id}'s checkpoint cannot be checked. {error}")
            return True
        if damaged:
            self._fall_back(trial_id, damaged)
        return True

    def _start_check(self, saved: Sequence[CheckpointRow]) -> futures.Future[list[Damage]]:
        check: futures.Future[list[Damage]] = futures.Future()

        def read() -> None:
            try:
                check.set_result(integrity.damaged_latest(self._store.home, saved))
            except Exception as error:
                check.set_exception(error)

        # A pool's thread would keep a paused supervisor from exiting until it had read everything.
        threading.Thread(target=read, name="undeterred-inspector", daemon=True).start()
        return check

    def _fall_back(self, trial_id: int, damaged: Sequence[Damage]) -> None:
        for checkpoint, flaw in damaged:
            if warning := self._store.checkpoints.mark_damaged(checkpoint, flaw):
                self._observer.notice(warning)
        left = self._store.checkpoints.of_trial(trial_id)
        self._observer.notice(
            f"Trial {trial_id} falls back to checkpoint {left[-1].uuid}, at step {left[-1].step}."
            if left
            else f"Trial {trial_id} has no other checkpoint, and starts from the beginning."
        )
