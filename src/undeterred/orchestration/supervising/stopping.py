"""End the trials that a searcher has stopped, whether or not they ask if they should stop."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from undeterred.catalog.store import Store
from undeterred.journal import notes
from undeterred.journal.records import SYSTEM
from undeterred.orchestration.supervising.attempt import RunningAttempt
from undeterred.orchestration.supervising.entry_code import EntryCode
from undeterred.orchestration.supervising.search_driver import SearchDriver

_GRACE_SECONDS = 30
_SILENT_SECONDS = 10


@dataclass
class _Stopped:
    """What a trial had logged when it was found to be stopped, and whether it has gone on."""

    since: float
    points: dict[int, int] = field(default_factory=dict)
    is_ignoring: bool = False


class Stopper:
    """Tells a trial that asks, and sends SIGTERM to a script that trains on without asking.

    A script often validates, saves and only then asks for the first time. So it is not taken to
    ignore the stop until one of its series grows, and never once any of the trials has asked.
    Code that calls `should_preempt` may do so seldom, and is believed until a stopped trial has
    run to its end without asking.
    """

    def __init__(
        self,
        store: Store,
        driver: SearchDriver,
        code: EntryCode,
        runs_a_class: bool,
        clock: Callable[[], float],
    ) -> None:
        self._store = store
        self._driver = driver
        self._code = code
        self._clock = clock
        self._trials_ask = runs_a_class
        self._has_run_to_its_end = False
        self._stopped = weakref.WeakKeyDictionary[RunningAttempt, _Stopped]()

    def observe(self, attempt: RunningAttempt) -> None:
        self._trials_ask |= notes.ASKS in attempt.notes

    def note_completion(self) -> None:
        """Take note that a stopped trial has exited well, and was never told of its stop."""
        self._has_run_to_its_end = True

    def stop(self, attempt: RunningAttempt, timeout: float, has_new_results: bool) -> None:
        """Move a stopped trial towards its end. Call this at every tick until it has gone."""
        trial = attempt.trial
        if self._trials_ask:
            attempt.preempt(timeout)
        elif self._driver.is_at_full_length(trial):  # Its last save and test are still to come.
            attempt.preempt(timeout if self._driver.is_past_full_length(trial) else math.inf)
        elif not self._has_run_to_its_end and self._code.calls("should_preempt"):
            attempt.preempt(timeout)
        elif (stopped := self._stopped.setdefault(attempt, _Stopped(self._clock()))).is_ignoring:
            attempt.terminate(min(timeout, _GRACE_SECONDS))
        else:
            attempt.preempt(timeout)
            # Acted on at the next tick, by when its node has said if it asked in the meantime.
            stopped.is_ignoring = self._driver.is_past_stop(trial) or (
                has_new_results and self._has_gone_on(trial.id, stopped)
            )

    def _has_gone_on(self, trial_id: int, stopped: _Stopped) -> bool:
        summaries = self._store.results.series_summaries(trial_id)
        points = {series.id: series.points for series in summaries if series.group != SYSTEM}
        earlier, stopped.points = stopped.points, points
        if any(points.get(series_id, 0) > count for series_id, count in earlier.items()):
            return True
        is_silent = self._clock() - stopped.since > _SILENT_SECONDS
        return is_silent and not any(map(self._code.calls, ("should_preempt", "should_stop")))
