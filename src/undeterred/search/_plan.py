"""What is known of a search before it starts."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from undeterred import config
from undeterred.search._brackets import Bracket, brackets_of
from undeterred.search._grid import Grid


@dataclass(frozen=True)
class Plan:
    trials: int | None
    max_concurrent: int
    brackets: Sequence[Bracket] = ()


def plan_of(settings: config.Searcher, space: config.SearchSpace) -> Plan:
    match settings:
        case config.SingleSearcher():
            return Plan(1, 1)
        case config.CustomSearcher():
            return Plan(None, settings.max_concurrent_trials or sys.maxsize)
        case config.RandomSearcher():
            return _capped(settings.max_trials, settings.max_concurrent_trials)
        case config.GridSearcher():
            return _capped(Grid(space).size, settings.max_concurrent_trials)
        case _:
            brackets = brackets_of(settings)
            return _capped(settings.max_trials, sum(b.concurrency for b in brackets), brackets)


def _capped(trials: int, cap: int, brackets: Sequence[Bracket] = ()) -> Plan:
    return Plan(trials, min(cap or trials, trials), brackets)
