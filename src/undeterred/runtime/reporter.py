"""Check reports of metrics, and send them to the store, TensorBoard and the searcher."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from undeterred.journal import records
from undeterred.link.base import Link
from undeterred.runtime.tensorboard import Tensorboard
from undeterred.system.packing import is_long
from undeterred.tracking import search_metric
from undeterred.tracking.recorder import Recorder
from undeterred.tracking.values import checked_name, checked_step, plain

logger = logging.getLogger("undeterred.core")

# How many of the latest reports are remembered, to catch one that changes a value.
_REMEMBERED_REPORTS = 1000


class Reporter:
    """Sends one process's reports. Those for one step and group merge, but may not disagree."""

    def __init__(self, link: Link, tensorboard: Tensorboard, recorder: Recorder) -> None:
        self._link = link
        self._tensorboard = tensorboard
        self._recorder = recorder
        self._search_metric = search_metric.of(link)
        self._reported: dict[tuple[str, int], dict[str, Any]] = {}
        self._unstorable: set[str] = set()
        # How far training has got, for results that come without a step of their own.
        self.last_step = link.spec.steps_completed

    def report(
        self,
        group: str,
        step: int,
        metrics: Mapping[str, Any],
        batch_metrics: Sequence[Mapping[str, Any]] | None = None,
        columns: dict[str, records.Column] | None = None,
    ) -> None:
        step = checked_step(step)
        earlier = self._reported.get((group, step), {})
        values = self._storable(metrics)
        for name in values.keys() & earlier.keys():
            # Compared as text, under which NaN equals itself.
            differs = values[name] != earlier[name] and repr(values[name]) != repr(earlier[name])
            if differs and values[name] is not None:
                raise ValueError(
                    f"The {group} metric {name!r} was reported as {earlier[name]!r} at step "
                    f"{step}, and cannot become {values[name]!r}."
                )
            del values[name]
        batches = None if batch_metrics is None else [self._storable(b) for b in batch_metrics]
        columns = {checked_name(name): column for name, column in (columns or {}).items()}
        self._link.report(records.Report(group, step, time.time(), values, batches, columns))
        if group in (records.TRAINING, records.VALIDATION):
            self.last_step = step
        self._reported[group, step] = earlier | {n: v for n, v in values.items() if v is not None}
        if len(self._reported) > _REMEMBERED_REPORTS:
            del self._reported[next(iter(self._reported))]
        self._tensorboard.write(group, step, values)
        if not self._link.spec.managed:
            logger.info("%s metrics at step %d: %s", group, step, values)
        if self._search_metric:
            in_loop = self._recorder.clock is not None
            self._search_metric.take_reported(self._link, group, step, values, in_loop=in_loop)

    def searched_value(self, validation: Mapping[str, Any]) -> Any:
        """The value of `searcher.metric` by which a validation will be judged, if it has one."""
        return self._search_metric.value_for(validation) if self._search_metric else None

    def take_over_search(self) -> set[str]:
        """Have the searcher hear only of reports. Return the names that validations need."""
        if self._search_metric is None:
            return set()
        self._search_metric.is_reported = True
        return self._search_metric.needed_in_validations()

    def has_validated(self, name: str) -> bool:
        reports = self._reported.items()
        return any(group == records.VALIDATION and name in seen for (group, _), seen in reports)

    def _storable(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name, value in metrics.items():
            try:
                # A series holds floats.
                values[checked_name(name)] = float(value) if is_long(value) else plain(value)
            except (TypeError, OverflowError) as error:
                if name not in self._unstorable:
                    self._unstorable.add(name)
                    logger.warning("The metric %r is left out, as %s.", name, error)
        return values
