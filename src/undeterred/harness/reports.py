"""Turn a controller's answers into reports."""

import itertools
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from undeterred import core
from undeterred.catalog.series import make_series, to_column
from undeterred.errors import suggestion
from undeterred.journal import records
from undeterred.runtime.attempt import Attempt, attempt_of
from undeterred.system.missing import is_missing
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.harness")


def report_training(
    attempt: Attempt, step: int, started: float, metrics: Mapping[str, Any]
) -> None:
    """Report a workload's averages, and give each per-batch number a point in its series."""
    batches = metrics.get("batch_metrics") or []
    steps = np.arange(step - len(batches) + 1, step + 1)
    times = metrics.get("batch_times") or np.linspace(started, time.time(), len(batches) + 1)[1:]
    columns = {}
    others: list[dict[str, Any]] = [{} for _ in batches]
    for name in batches[0] if batches else ():
        values = [batch.get(name) for batch in batches]
        present = np.array([type(value) is float or not is_missing(value) for value in values])
        numbers = _numbers(list(itertools.compress(values, present)))
        if numbers is None:
            for batch, value in zip(others, values, strict=True):
                batch[name] = value
        else:
            series = make_series(steps[present], numbers, np.asarray(times)[present])
            columns[str(name)] = to_column(series)
    attempt.reporter.report(records.TRAINING, step, metrics["avg_metrics"], others, columns)


def _numbers(values: Sequence[Any]) -> Any:
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    is_one_number_each = 0 < array.size == len(values) and array.dtype.kind in "biuf"
    return array.reshape(-1) if is_one_number_each else None


class SearchMetric:
    """Decides whether a validation is the best of its experiment so far."""

    def __init__(self, context: core.Context) -> None:
        self._attempt = attempt_of(context)
        searcher = self._attempt.spec.config.get("searcher") or {}
        self._train = context.train
        self._name = searcher.get("metric")
        self._sign = 1 if searcher.get("smaller_is_better", True) else -1
        self._warned = False
        # The best that this trial has reached. What it reached before a resume is not known.
        self._own_best = -math.inf if self._attempt.spec.steps_completed else math.inf

    def read(self, metrics: Mapping[str, Any]) -> float | None:
        """The metric's value if it is a finite number. Its absence is warned of once."""
        value = plain(self._attempt.reporter.searched_value(metrics), fallback=repr)
        if isinstance(value, int | float):
            return value if math.isfinite(value) else None
        if self._name and not self._warned:
            self._warned = True
            logger.warning(
                "searcher.metric is %r, but the validation holds no number of that name, so it "
                "cannot be ranked. %s",
                self._name,
                suggestion(self._name, list(map(str, metrics))),
            )
        return None

    def beats_best(self, value: float | None) -> bool:
        """Return whether a value is the best. A tie counts, as this trial may have the lower id."""
        if value is None:
            return False
        best, score = self._train.get_experiment_best_validation(), self._sign * value
        is_new, self._own_best = score < self._own_best, min(score, self._own_best)
        return best is None or score < self._sign * best or (value == best and is_new)
