"""A preview of a search, for people to read before they run it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from undeterred.config import ExperimentConfig, Length
from undeterred.config.searchers import Halving
from undeterred.search._plan import (
    STARTUP_TRIALS,
    Plan,
    divisor_of,
    plan_of,
    promoted,
    require_optuna,
    rung_counts,
    uses_tpe,
)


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
