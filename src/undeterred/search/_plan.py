"""The plan of a search, and its preview: trials, concurrency, and ASHA's brackets and rungs.

The arithmetic is exact: in floats, the logarithm of 1000 in base 10 falls just short of 3.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from undeterred import config
from undeterred.config import AsyncHalvingSearcher, ExperimentConfig, Length
from undeterred.config.searchers import Halving
from undeterred.errors import InvalidExperimentException
from undeterred.search._space import Grid
from undeterred.system.extras import require

_MOST_RUNGS = 100
STARTUP_TRIALS = 10
"""Trials are drawn at random until this many have ended."""


@dataclass(frozen=True)
class Bracket:
    rungs: tuple[int, ...]
    trials: int
    concurrency: int
    """Its share at the start. With 0, it waits until another bracket has no more trials."""


def divisor_of(settings: Halving) -> Fraction:
    return Fraction(str(settings.divisor))


def promoted(entrants: int, divisor: Fraction) -> int:
    """Return how many of a rung's trials go on to the next."""
    return max(entrants // divisor, 1)


def brackets_of(settings: Halving) -> list[Bracket]:
    divisor = divisor_of(settings)
    depths = rung_counts(settings)[: settings.max_trials]
    if depths[0] > _MOST_RUNGS:
        raise InvalidExperimentException(f"a bracket may have at most {_MOST_RUNGS} rungs")
    trials = _shared_trials(settings.max_trials, [divisor ** (n - 1) / n for n in depths])
    return [
        Bracket(_rungs(depth, settings.max_time, divisor), count, concurrency)
        for depth, count, concurrency in zip(
            depths, trials, _shared_concurrency(settings, trials), strict=True
        )
    ]


def rung_counts(settings: Halving) -> list[int]:
    """Return the number of rungs of each bracket, largest first."""
    if isinstance(settings, AsyncHalvingSearcher):
        return [settings.num_rungs]
    if settings.bracket_rungs:
        return sorted(settings.bracket_rungs, reverse=True)
    divisor, room = divisor_of(settings), min(settings.max_time, settings.max_trials)
    most = 1
    while most < min(settings.max_rungs, _MOST_RUNGS + 1) and divisor**most <= room:
        most += 1
    fewest = {"aggressive": most, "standard": (most - 1) // 2 + 1, "conservative": 1}[settings.mode]
    return list(range(most, fewest - 1, -1))


def _rungs(depth: int, max_time: int, divisor: Fraction) -> tuple[int, ...]:
    return tuple(max(max_time // divisor**above, 1) for above in reversed(range(depth)))


def _shared_trials(total: int, weights: list[Fraction]) -> list[int]:
    whole = sum(weights)
    counts = [max(total * weight // whole, 1) for weight in weights]
    counts[0] += max(total - sum(counts), 0)
    # The brackets that were raised to one trial are paid for by the largest.
    for _ in range(sum(counts) - total):
        counts[counts.index(max(counts))] -= 1
    return counts


def _shared_concurrency(settings: Halving, trials: list[int]) -> list[int]:
    if settings.max_concurrent_trials:
        each, extra = divmod(settings.max_concurrent_trials, len(trials))
        return [each + (position < extra) for position in range(len(trials))]
    divisor = divisor_of(settings)
    if isinstance(settings, AsyncHalvingSearcher):
        automatic = int(divisor ** (settings.num_rungs - 1))
    else:
        automatic = max(trials[-1], int(divisor))
    return [min(automatic, count) for count in trials]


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


def uses_tpe(settings: config.Searcher) -> bool:
    return getattr(settings, "sampler", None) == "tpe"


def require_optuna() -> None:
    require("optuna", "searcher.sampler: tpe")


@dataclass(frozen=True)
class Preview:
    """What a search is expected to run.

    Attributes:
        trials: How many trials it has. None for a custom searcher.
        rows: For ASHA, pairs of a number of trials and the time at which they end, earliest first.
        unit: What those times count.
        warnings: The settings that may not do what their writer meant.
    """

    trials: int | None
    rows: list[tuple[int, int]]
    unit: str | None
    warnings: list[str]


def preview(config: ExperimentConfig) -> Preview:
    """Return the preview of the search in `config`.

    Raises:
        InvalidExperimentException: The search cannot be run.
    """
    settings = config.searcher
    plan = plan_of(settings, config.hyperparameters)
    warnings: list[str] = []
    if uses_tpe(settings):
        require_optuna()
        warnings += _tpe_warnings(plan)
    if not isinstance(settings, Halving):
        return Preview(plan.trials, [], None, warnings)
    warnings += _halving_warnings(settings, plan)
    return Preview(plan.trials, _rows(settings, plan), settings.time_metric, warnings)


def _rows(settings: Halving, plan: Plan) -> list[tuple[int, int]]:
    ending: Counter[int] = Counter()
    for bracket in plan.brackets:
        *lower, top = bracket.rungs
        entrants = bracket.trials
        for rung in lower:
            passing = promoted(entrants, divisor_of(settings))
            ending[rung] += entrants - passing
            entrants = passing
        ending[top] += entrants
    return [(count, time) for time, count in sorted(ending.items()) if count]


def _tpe_warnings(plan: Plan) -> Iterator[str]:
    # Each trial after the first batch is created by one exit.
    if (plan.trials or 0) - plan.max_concurrent < STARTUP_TRIALS:
        yield (
            f"searcher.sampler: tpe has no effect, because it starts once {STARTUP_TRIALS} trials "
            f"have ended, and with {plan.max_concurrent} at once all {plan.trials} exist by then; "
            "raise max_trials or lower max_concurrent_trials"
        )


def _halving_warnings(settings: Halving, plan: Plan) -> Iterator[str]:
    if (asked := len(rung_counts(settings))) > len(plan.brackets):
        yield (
            f"searcher.max_trials is {settings.max_trials}, so only {len(plan.brackets)} "
            f"of the {asked} brackets run"
        )
    deepest = plan.brackets[0].rungs
    if len(deepest) == 1:
        yield "searcher: there is only one rung, at max_time, so no trial is stopped early"
    if len(set(deepest)) < len(deepest):
        yield (
            f"searcher.max_time is too small for {len(deepest)} rungs, so some coincide: "
            f"{', '.join(map(str, deepest))}"
        )
    length = settings.max_length
    in_same_unit = isinstance(length, Length) and length.unit == settings.time_metric
    if isinstance(length, Length) and in_same_unit and length.value < settings.max_time:
        yield (
            f"searcher.max_length ({length.value}) ends trials before max_time "
            f"({settings.max_time})"
        )
