"""Trials with invalid hyperparameters do not count against `max_trials`, up to a point."""

from undeterred.search._messages import Exited, TrialExit

# Without a bound, a search in which every trial is invalid would never end.
_REFUNDS_PER_TRIAL = 10


class Refunds:
    def __init__(self, max_trials: int) -> None:
        self._left = _REFUNDS_PER_TRIAL * max_trials

    def claim(self, event: Exited) -> bool:
        granted = event.how == TrialExit.INVALID_HP and self._left > 0
        self._left -= granted
        return granted
