"""The six measures: how much work each tracker is given, and the table that results."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.support import report
from benchmarks.support.report import microseconds, milliseconds
from benchmarks.tracking import work
from benchmarks.tracking.contenders import (
    FLOOR,
    MLFLOW,
    MLFLOW_ASYNC,
    OURS,
    OURS_AT_SCALE,
    TENSORBOARD,
    TRACKIO,
    TRACKIO_SQL,
    WANDB,
    Results,
    Tracker,
    compete,
)

# Slower trackers get less work. Ours must fill and ingest several journal files.
LOG_CALLS = {
    OURS: 300_000,
    FLOOR: 100_000,
    TRACKIO: 40_000,
    TENSORBOARD: 1_500,
    WANDB: 5_000,
    MLFLOW_ASYNC: 500,
    MLFLOW: 150,
}
STORED_POINTS = dict.fromkeys((OURS, TENSORBOARD, TRACKIO, WANDB, MLFLOW), 50_000)
READ_POINTS = {OURS: 10**6, TRACKIO: 10**6, MLFLOW: 50_000, TENSORBOARD: 50_000}
TRIALS = {OURS: 1_000, MLFLOW: 1_000, TRACKIO_SQL: 1_000, OURS_AT_SCALE: 10_000}
OPENED_RUNS = dict.fromkeys((OURS, TRACKIO, TENSORBOARD, WANDB, MLFLOW), 1)
MOST_GROWTH = 1.3


@dataclass(frozen=True)
class Effort:
    rounds: int
    divisor: int = 1

    def scaled(self, sizes: Mapping[Tracker, int]) -> dict[Tracker, int]:
        return {tracker: size // self.divisor for tracker, size in sizes.items()}


def log(effort: Effort) -> None:
    results = _logging(effort)
    columns = {
        "Calls": _sizes(effort.scaled(LOG_CALLS)),
        "Mean": _medians(results, "mean", microseconds),
        "99th percentile": _medians(results, "percentile_99", microseconds),
        "Longest": _medians(results, "longest", milliseconds),
    }
    _print(results, columns, "mean", 6, f"One `log()` of {len(work.METRICS)} scalars.")


def throughput(effort: Effort) -> None:
    results = _logging(effort)
    calls = effort.scaled(LOG_CALLS)
    columns = {
        "Points": _sizes({tracker: calls[tracker] * len(work.METRICS) for tracker in calls}),
        "Points a second": _medians(results, "seconds_a_point", lambda s: f"{1 / s:,.0f}"),
    }
    _print(results, columns, "seconds_a_point", 5, "From the first `log()` to the end of closing.")


def size(effort: Effort) -> None:
    points = effort.scaled(STORED_POINTS)
    results = compete("storing", points, rounds=1)
    columns = {
        "Points": _sizes(points),
        "Bytes a point": _medians(results, "bytes_a_point", "{:.1f}".format),
    }
    _print(results, columns, "bytes_a_point", 5, "The store's growth with a noisy float32 loss.")


def read(effort: Effort) -> None:
    points = effort.scaled(READ_POINTS)
    results = compete("reading", points, effort.rounds)
    columns = {
        "Points read": _sizes(points),
        "For a million": _medians(results, "seconds_a_point", lambda s: milliseconds(s * 10**6)),
    }
    _print(results, columns, "seconds_a_point", 40, "Reading one whole series.")


def find(effort: Effort) -> None:
    trials = effort.scaled(TRIALS)
    # Turns cost little beside filling the stores.
    results = compete("filtering", trials, 2 * effort.rounds + 1)
    columns = {"Trials": _sizes(trials), "Time": _medians(results, "seconds", milliseconds)}
    limit = MOST_GROWTH * trials[OURS_AT_SCALE] / trials[OURS]
    is_linear = _ratio(results, OURS_AT_SCALE, "seconds") <= limit
    linearity = {OURS_AT_SCALE: report.target(f"at most {limit:g}x", is_linear)}
    _print(results, columns, "seconds", 5, "Filtering on two fields, and sorting.", linearity)


def start(effort: Effort) -> None:
    results = compete("opening", OPENED_RUNS, 1 + effort.rounds)
    first = {tracker: turns[:1] for tracker, turns in results.items()}
    later = {tracker: turns[1:] for tracker, turns in results.items()}
    columns = {
        "In a new store": _medians(first, "seconds", milliseconds),
        "Later runs": _medians(later, "seconds", milliseconds),
    }
    _print(later, columns, "seconds", 1, "From starting Python to an open run.")


MEASURES = {each.__name__: each for each in (log, throughput, size, read, find, start)}
Column = Mapping[Tracker, str]


@functools.cache
def _logging(effort: Effort) -> Results:
    return compete("logging", effort.scaled(LOG_CALLS), effort.rounds)


def _print(
    results: Results,
    columns: Mapping[str, Column],
    cost: str,
    least_lead: int,
    note: str,
    other_targets: Column | None = None,
) -> None:
    """The ratio is of `cost`, and every peer's must be at least `least_lead`."""
    rows = []
    for tracker in results:
        ratio = _ratio(results, tracker, cost)
        verdict = (other_targets or {}).get(tracker, "")
        if tracker.peer:
            verdict = report.target(f"at least {least_lead}x", ratio >= least_lead)
        cells = [column[tracker] for column in columns.values()]
        rows.append([tracker.name, *cells, f"{ratio:,.2f}x", verdict])
    peers = dict.fromkeys(tracker.peer for tracker in results if tracker.peer)
    report.print_table(["Tracker", *columns, "Cost over ours", "Target"], rows, note, *peers)


def _ratio(results: Results, tracker: Tracker, key: str) -> float:
    return report.median_ratio(_values(results[tracker], key), _values(results[OURS], key))


def _medians(results: Results, key: str, show: Callable[[float], str]) -> Column:
    return {t: show(statistics.median(_values(turns, key))) for t, turns in results.items()}


def _values(turns: Sequence[Mapping[str, float]], key: str) -> list[float]:
    return [turn[key] for turn in turns]


def _sizes(sizes: Mapping[Tracker, int]) -> Column:
    return {tracker: f"{count:,}" for tracker, count in sizes.items()}
