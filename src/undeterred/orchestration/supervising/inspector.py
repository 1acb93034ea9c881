"""Check the checkpoint that a trial is about to resume from, without holding up other trials."""

import threading
from collections.abc import Sequence
from concurrent import futures

from undeterred.catalog.results import integrity
from undeterred.catalog.results.integrity import Damage
from undeterred.catalog.rows import CheckpointRow
from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.orchestration.supervising.observer import Observer

_MOST_AT_ONCE = 4
# Enough for a small checkpoint, whose trial then keeps its turn for the slots.
_GLANCE_SECONDS = 0.1


class Inspector:
    """It runs beside the store, so a trial is told of a sound checkpoint wherever it is placed."""

    def __init__(self, store: Store, observer: Observer) -> None:
        self._store = store
        self._observer = observer
        self._findings: dict[int, futures.Future[list[Damage]]] = {}

    def has_cleared(self, trial_id: int) -> bool:
        """Ask until it has. By then the trial's damaged checkpoints are no longer listed."""
        if trial_id not in self._findings:
            if sum(not finding.done() for finding in self._findings.values()) >= _MOST_AT_ONCE:
                return False
            if not (saved := self._store.checkpoints.of_trial(trial_id)):
                return True
            self._findings[trial_id] = self._inspect(saved)
            futures.wait([self._findings[trial_id]], _GLANCE_SECONDS)
        if not self._findings[trial_id].done():
            return False
        try:
            damaged = self._findings.pop(trial_id).result()
        except UndeterredError as error:  # The trial may fare better, on its node or by waiting.
            self._observer.notice(f"Trial {trial_id}'s checkpoint cannot be checked. {error}")
            return True
        if damaged:
            self._fall_back(trial_id, damaged)
        return True

    def _inspect(self, saved: Sequence[CheckpointRow]) -> futures.Future[list[Damage]]:
        finding: futures.Future[list[Damage]] = futures.Future()

        def read() -> None:
            try:
                finding.set_result(integrity.damaged_latest(self._store.home, saved))
            except Exception as error:
                finding.set_exception(error)

        # A pool's thread would keep a paused supervisor from exiting until it had read everything.
        threading.Thread(target=read, name="undeterred-inspector", daemon=True).start()
        return finding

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
