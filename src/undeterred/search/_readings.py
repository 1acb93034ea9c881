"""The two numbers that a search takes from a validation."""

import math
from numbers import Real

from undeterred import config
from undeterred.search._messages import Validated

Halving = config.AsyncHalvingSearcher | config.AdaptiveAshaSearcher

WORST = math.inf


def loss_of(event: Validated, settings: config.Searcher) -> float:
    value = _finite(event.metrics.get(settings.metric))
    if value is None:
        return WORST
    return value if settings.smaller_is_better else -value


def time_of(event: Validated, settings: Halving) -> int | None:
    time = _finite(event.metrics.get(settings.time_metric))
    if time is None:
        return event.step if settings.time_metric == "batches" else None
    return int(time)


def _finite(value: object) -> float | None:
    if not isinstance(value, Real):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None
