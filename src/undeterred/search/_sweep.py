"""The searchers that run every trial to its end: single, random and grid."""

from collections.abc import Iterator

from undeterred.config import GridSearcher, RandomSearcher
from undeterred.search._grid import Grid
from undeterred.search._messages import Action, Create, Exited
from undeterred.search._plan import Plan
from undeterred.search._refunds import Refunds
from undeterred.search._searcher import SearchContext, Searcher


class Sweep(Searcher):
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


class Lone(Searcher):
    """One trial, which is not replaced however it ends."""

    def start(self) -> Iterator[Action]:
        yield Create(self.context.next_trial())
