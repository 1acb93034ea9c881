"""Show why a cluster keeps a trial waiting, as the status of the trial that is next in line."""

from collections.abc import Iterable

from undeterred.catalog.rows import WAITING_FOR, TrialRow
from undeterred.catalog.runs.supervision import Supervision
from undeterred.catalog.store import Store


class WaitingStatus:
    """The status that the trial had before comes back afterwards."""

    def __init__(self, store: Store, log: Supervision) -> None:
        self._catalog = store.catalog
        self._log = log
        self._covered: TrialRow | None = None
        self._reason: str | None = None

    def clear_leftovers(self, trials: Iterable[TrialRow]) -> None:
        """Those of a supervisor that was killed, or cut off from its catalog."""
        for trial in trials:
            if trial.status and trial.status.startswith(WAITING_FOR):
                self._log.set_status(trial.id, None)

    def show(self, trial_id: int, reason: str) -> bool:
        """Return whether that is news."""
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
