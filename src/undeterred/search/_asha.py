"""Asynchronous successive halving, in one bracket or several."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field

from undeterred.search._brackets import Bracket, divisor_of, survivors
from undeterred.search._messages import Action, Create, Exited, Stop, TrialExit, Validated
from undeterred.search._plan import Plan
from undeterred.search._readings import WORST, Halving, time_of
from undeterred.search._refunds import Refunds
from undeterred.search._searcher import SearchContext, Searcher


class _Ladder:
    """A bracket under way."""

    def __init__(self, bracket: Bracket) -> None:
        self.bracket = bracket
        self.unstarted = bracket.trials
        self.sorted_losses: list[list[float]] = [[] for _ in bracket.rungs]


@dataclass
class _Climber:
    """An unfinished trial, and the loss with which it entered each rung so far."""

    ladder: _Ladder
    losses: list[float] = field(default_factory=list)
    is_stopped: bool = False

    def has_reached_next_rung(self, time: int) -> bool:
        return time >= self.ladder.bracket.rungs[len(self.losses)]

    def is_at_top(self) -> bool:
        return len(self.losses) == len(self.ladder.bracket.rungs)

    def enter_next_rung(self, loss: float) -> tuple[int, int]:
        """Return how many are ahead of it, equals included, and how many the rung now holds."""
        rung = self.ladder.sorted_losses[len(self.losses)]
        ahead = bisect.bisect_right(rung, loss)
        rung.insert(ahead, loss)
        self.losses.append(loss)
        return ahead, len(rung)

    def withdraw(self) -> None:
        for rung, loss in zip(self.ladder.sorted_losses, self.losses, strict=False):
            del rung[bisect.bisect_left(rung, loss)]


class Asha(Searcher):
    def __init__(self, context: SearchContext, settings: Halving, plan: Plan) -> None:
        super().__init__(context)
        self._settings = settings
        self._divisor = divisor_of(settings)
        self._concurrency = plan.max_concurrent
        self._ladders = [_Ladder(bracket) for bracket in plan.brackets]
        self._climbers: dict[int, _Climber] = {}
        self._refunds = Refunds(settings.max_trials)

    def start(self) -> Iterator[Action]:
        for ladder in self._ladders:
            for _ in range(min(ladder.bracket.concurrency, ladder.unstarted)):
                yield from self._create(ladder)
        for _ in range(self._concurrency - len(self._climbers)):
            yield from self._create(self._ladders[0])

    def on_validation(self, event: Validated) -> Iterator[Action]:
        time, loss = time_of(event, self._settings), self.context.loss(event)
        climber = self._climbers[event.trial]
        while time is not None and climber.has_reached_next_rung(time):
            ahead, entrants = climber.enter_next_rung(loss)
            if climber.is_at_top() or loss == WORST or ahead >= survivors(entrants, self._divisor):
                climber.is_stopped = True
                yield Stop(event.trial)
                return

    def on_exit(self, event: Exited) -> Iterator[Action]:
        climber = self._climbers.pop(event.trial)
        if event.how == TrialExit.INVALID_HP:
            climber.withdraw()
        elif event.how != TrialExit.COMPLETED and not climber.is_stopped:
            climber.enter_next_rung(WORST)
        if self._refunds.claim(event):
            climber.ladder.unstarted += 1
        yield from self._create(climber.ladder)

    def _create(self, preferred: _Ladder) -> Iterator[Create]:
        """A bracket with no trials left hands its place to the first that has some."""
        ladder = next((each for each in (preferred, *self._ladders) if each.unstarted), None)
        if ladder:
            ladder.unstarted -= 1
            trial = self.context.next_trial()
            self._climbers[trial] = _Climber(ladder)
            yield Create(trial)
