"""The built-in searchers: single, random and grid, and asynchronous successive halving."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

from undeterred.config import GridSearcher, RandomSearcher
from undeterred.config.searchers import WORST, Halving, time_of
from undeterred.search._plan import Bracket, Plan, divisor_of, promoted
from undeterred.search._searcher import (
    Action,
    Create,
    Exited,
    SearchContext,
    Searcher,
    Stop,
    TrialExit,
    Validated,
)
from undeterred.search._space import Grid

# Without a bound, a search in which every trial is invalid would never end.
_REFUNDS_PER_TRIAL = 10


class Refunds:
    """Replaces trials that had invalid hyperparameters, up to a limit."""

    def __init__(self, max_trials: int) -> None:
        self._left = _REFUNDS_PER_TRIAL * max_trials

    def claim(self, event: Exited) -> bool:
        granted = event.how == TrialExit.INVALID_HP and self._left > 0
        self._left -= granted
        return granted


class Sweep(Searcher):
    """The searcher that runs every trial to its end: single, random or grid."""

    def __init__(self, context: SearchContext, plan: Plan) -> None:
        super().__init__(context)
        assert plan.trials is not None
        settings = context.settings
        self._concurrency = plan.max_concurrent
        self._unstarted = plan.trials
        self._grid = Grid(context.space) if isinstance(settings, GridSearcher) else None
        self._refunds = Refunds(plan.trials if isinstance(settings, RandomSearcher) else 0)

    def start(self) -> Iterator[Action]:
        for _ in range(self._concurrency):
            yield self._create()

    def on_exit(self, event: Exited) -> Iterator[Action]:
        if self._refunds.claim(event):
            self._unstarted += 1
        if self._unstarted:
            yield self._create()

    def _create(self) -> Create:
        self._unstarted -= 1
        trial = self.context.next_trial()
        return Create(trial, self._grid.point(trial) if self._grid else None)


class SingleTrial(Searcher):
    """One trial, which is not replaced however it ends."""

    def start(self) -> Iterator[Action]:
        yield Create(self.context.next_trial())


class _BracketState:
    """A bracket under way."""

    def __init__(self, bracket: Bracket) -> None:
        self.bracket = bracket
        self.unstarted = bracket.trials
        self.sorted_losses: list[list[float]] = [[] for _ in bracket.rungs]


@dataclass
class _TrialState:
    """An unfinished trial, and the loss with which it entered each rung so far."""

    state: _BracketState
    losses: list[float] = field(default_factory=list)
    is_stopped: bool = False

    def has_reached_next_rung(self, time: int) -> bool:
        return time >= self.state.bracket.rungs[len(self.losses)]

    def is_at_top(self) -> bool:
        return len(self.losses) == len(self.state.bracket.rungs)

    def enter_next_rung(self, loss: float) -> tuple[int, int]:
        """Return how many are ahead of it, equals included, and how many the rung now holds."""
        rung = self.state.sorted_losses[len(self.losses)]
        ahead = bisect.bisect_right(rung, loss)
        rung.insert(ahead, loss)
        self.losses.append(loss)
        return ahead, len(rung)

    def withdraw(self) -> None:
        for rung, loss in zip(self.state.sorted_losses, self.losses, strict=False):
            del rung[bisect.bisect_left(rung, loss)]


class Asha(Searcher):
    """Asynchronous successive halving, in one bracket or several."""

    def __init__(self, context: SearchContext, settings: Halving, plan: Plan) -> None:
        super().__init__(context)
        self._settings = settings
        self._divisor = divisor_of(settings)
        self._concurrency = plan.max_concurrent
        self._brackets = [_BracketState(bracket) for bracket in plan.brackets]
        self._trials: dict[int, _TrialState] = {}
        self._refunds = Refunds(settings.max_trials)

    def start(self) -> Iterator[Action]:
        for state in self._brackets:
            for _ in range(min(state.bracket.concurrency, state.unstarted)):
                yield from self._create(state)
        for _ in range(self._concurrency - len(self._trials)):
            yield from self._create(self._brackets[0])

    def on_validation(self, event: Validated) -> Iterator[Action]:
        time, loss = time_of(self._settings, event.step, event.metrics), self.context.loss(event)
        progress = self._trials[event.trial]
        while time is not None and progress.has_reached_next_rung(time):
            ahead, entrants = progress.enter_next_rung(loss)
            if progress.is_at_top() or loss == WORST or ahead >= promoted(entrants, self._divisor):
                progress.is_stopped = True
                yield Stop(event.trial)
                return

    def on_exit(self, event: Exited) -> Iterator[Action]:
        progress = self._trials.pop(event.trial)
        if event.how == TrialExit.INVALID_HP:
            progress.withdraw()
        elif event.how != TrialExit.COMPLETED and not progress.is_stopped:
            progress.enter_next_rung(WORST)
        if self._refunds.claim(event):
            progress.state.unstarted += 1
        yield from self._create(progress.state)

    def _create(self, preferred: _BracketState) -> Iterator[Create]:
        """A bracket with no trials left hands its place to the first that has some."""
        state = next((each for each in (preferred, *self._brackets) if each.unstarted), None)
        if state:
            state.unstarted -= 1
            trial = self.context.next_trial()
            self._trials[trial] = _TrialState(state)
            yield Create(trial)
