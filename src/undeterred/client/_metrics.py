"""Reports as Determined presents them: one by one, or summed up."""

import dataclasses
import datetime
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from undeterred.catalog.rows import SeriesRow
from undeterred.journal.records import SYSTEM, TRAINING, VALIDATION
from undeterred.service.access import connect
from undeterred.service.operations import Service
from undeterred.system.home import Home

_SUMMARY_KEYS = {TRAINING: "avg_metrics", VALIDATION: "validation_metrics"}
_JSON_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


@dataclasses.dataclass(frozen=True)
class TrialMetrics:
    """One report. `trial_run_id` is the number of the attempt that made it."""

    trial_id: int
    trial_run_id: int
    steps_completed: int
    end_time: datetime.datetime
    metrics: dict[str, Any]
    group: str
    batch_metrics: list[dict[str, Any]] | None = None

    @property
    def total_batches(self) -> int:
        """Determined's other name for `steps_completed`."""
        return self.steps_completed


def utc(seconds: float) -> datetime.datetime:
    return datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)


def iter_reports(home: Home, trial_ids: Iterable[int], group: str | None) -> Iterator[TrialMetrics]:
    """Yield reports trial by trial and group by group, in step order. No `group` means all."""
    for trial_id in trial_ids:
        with connect(home) as service:
            groups = service.results.report_groups(trial_id) if group is None else [group]
            rows = [r for g in groups for r in service.results.reports_with_batches(trial_id, g)]
        for r in rows:
            yield TrialMetrics(
                trial_id, r.attempt, r.step, utc(r.time), r.metrics, r.group, r.batch_metrics
            )


def summarize(service: Service, trial_id: int) -> dict[str, dict[str, dict[str, Any]]]:
    """Summarize a trial's reported metrics, and the series that were only ever logged."""
    values: defaultdict[tuple[str, str], list[Any]] = defaultdict(list)
    for report in service.results.reports(trial_id):
        for name, value in report.metrics.items():
            values[report.group, name].append(value)
    found = {key: _summary(history) for key, history in values.items()}
    logged = [
        row
        for row in service.results.series_summaries(trial_id)
        if row.group != SYSTEM and (row.group, row.name) not in found
    ]
    # Stored summaries leave out NaN and the infinities, so series with those are read in full.
    odd = [row.id for row in logged if row.finite_points < row.points or row.sum is None]
    read = service.results.series_by_id(odd)
    for row in logged:
        summary = _summary(read[row.id].value.tolist()) if row.id in read else _finite_summary(row)
        found[row.group, row.name] = summary
    summaries: dict[str, dict[str, dict[str, Any]]] = {}
    for (group, name), summary in found.items():
        summaries.setdefault(_SUMMARY_KEYS.get(group, group), {})[name] = summary
    return summaries


def _finite_summary(row: SeriesRow) -> dict[str, Any]:
    assert row.sum is not None
    return {
        "type": "number",
        "count": row.points,
        "sum": row.sum,
        "min": row.min,
        "max": row.max,
        "mean": row.sum / row.points,
        "last": row.last,
    }


def _summary(history: list[Any]) -> dict[str, Any]:
    present = [value for value in history if value is not None]
    kinds = {_JSON_TYPES[type(value)] for value in present} or {"null"}
    if kinds != {"number"}:
        return {"type": kinds.pop() if len(kinds) == 1 else "string", "last": history[-1]}
    # A NaN shows in the sum and the mean. It is neither the least nor the greatest.
    comparable = [value for value in present if not math.isnan(value)]
    return {
        "type": "number",
        "count": len(present),
        "sum": sum(present),
        "min": min(comparable, default=math.nan),
        "max": max(comparable, default=math.nan),
        "mean": sum(present) / len(present),
        "last": history[-1],
    }
