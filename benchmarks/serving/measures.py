"""The three measures: how much work each server is given, and the table that results."""

import functools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import httpx

from benchmarks.serving import contents, crowd
from benchmarks.serving.servers import PAGE_SIZE, Server
from benchmarks.support import peers, report
from benchmarks.support.contender import interleaved
from benchmarks.support.report import milliseconds
from benchmarks.support.workspace import workspace
from benchmarks.tracking import work

CHART_LEAD, TABLE_LEAD = 50, 5
# The most that MLflow gives. Both servers send a series that is no longer than this whole.
_WHOLE_SERIES = 2500

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Effort:
    points: int
    trials: int
    rounds: int
    our_calls: int
    mlflow_calls: int


FULL = Effort(points=10**6, trials=10_000, rounds=5, our_calls=1000, mlflow_calls=10)
QUICK = Effort(points=10**5, trials=1_000, rounds=3, our_calls=100, mlflow_calls=1)


def chart(ours: Server, mlflow: Server, effort: Effort) -> None:
    baseline, longer = (ours, effort.points), (ours, effort.points * contents.LONGER)
    requests = {}
    for server, points in (baseline, (mlflow, effort.points), longer):
        run = server.ids("series-")[contents.series_name(points)]
        ask = functools.partial(server.ask_for_curves, [run], "loss", server.chart_points)
        requests[server, points] = ask
    answers, seconds = _race(requests, effort.rounds)

    rows = []
    for (server, points), answer in answers.items():
        [curve] = server.curves_in(answer).values()
        if (curve[0][0], curve[-1][0]) != (0, points - 1):
            raise RuntimeError(f"{server.name}'s curve does not span its {points:,} points.")
        spike = "shown" if (contents.spike_step(points), contents.SPIKE) in curve else "lost"
        lead = CHART_LEAD if server is mlflow else None
        times = _time_cells(seconds[server, points], seconds[baseline], lead)
        rows.append([server.name, f"{points:,}", f"{len(curve):,}", spike, *times])
    header = ["Server", "Points", "Points sent", "One-point spike", *_TIME_HEADER]
    report.print_table(header, rows, "The data for one unzoomed chart.", peers.MLFLOW)


def table(ours: Server, mlflow: Server, effort: Effort) -> None:
    requests = {server: server.ask_for_table for server in (ours, mlflow)}
    # Rounds cost little beside filling the stores.
    answers, seconds = _race(requests, 4 * effort.rounds + 1)
    best = sorted(work.trials(effort.trials), key=lambda trial: trial.validation_losses[-1])

    rows = []
    for server, answer in answers.items():
        if server.names_in(answer) != [trial.name for trial in best[:PAGE_SIZE]]:
            raise RuntimeError(f"{server.name}'s page is not the {PAGE_SIZE} best trials.")
        lead = TABLE_LEAD if server is mlflow else None
        times = _time_cells(seconds[server], seconds[ours], lead)
        rows.append([server.name, f"{effort.trials:,}", *times])
    note = f"The first {PAGE_SIZE} trials, sorted by a metric."
    report.print_table(["Server", "Trials", *_TIME_HEADER], rows, note, peers.MLFLOW)


def clients(ours: Server, mlflow: Server, effort: Effort) -> None:
    ours_row, is_whole = _crowd_row(ours, effort.our_calls)
    mlflow_row, _ = _crowd_row(mlflow, effort.mlflow_calls)
    rows = [[*ours_row, report.target("nothing lost", is_whole)], [*mlflow_row, ""]]
    header = ["Server", "Points", "Points a second", "Median call", "99th percentile", "Longest"]
    header += ["Errors", "Warnings", "Lost", "Extra", "Target"]
    note = f"{contents.CLIENTS} clients at once. Each call logs {len(work.METRICS)} scalars."
    report.print_table(header, rows, note, peers.MLFLOW)


MEASURES = {each.__name__: each for each in (chart, table, clients)}
_TIME_HEADER = ("Time", "Cost over ours", "Target")


def _race(
    requests: Mapping[_Key, Callable[[], httpx.Response]], rounds: int
) -> tuple[dict[_Key, httpx.Response], dict[_Key, list[float]]]:
    """The answers to a first round, which warms caches, and the times of the later ones."""

    def timed(ask: Callable[[], httpx.Response]) -> float:
        began = time.perf_counter()
        ask()
        return time.perf_counter() - began

    answers = {key: ask() for key, ask in requests.items()}
    timers = {key: functools.partial(timed, ask) for key, ask in requests.items()}
    return answers, interleaved(timers, rounds)


def _time_cells(seconds: list[float], ours: list[float], least_lead: int | None) -> list[str]:
    ratio = report.median_ratio(seconds, ours)
    verdict = report.target(f"at least {least_lead}x", ratio >= least_lead) if least_lead else ""
    return [milliseconds(statistics.median(seconds)), f"{ratio:,.2f}x", verdict]


def _crowd_row(server: Server, calls: int) -> tuple[list[str], bool]:
    """And whether the server has every point exactly once."""
    with workspace() as space:  # Not the server's, so that points can reach it only over HTTP.
        space.variables |= server.client_variables
        space.wait(space.run_module(crowd.__name__, server.tracker, calls, python=server.python))
        accounts = crowd.accounts_in(space.folder)
    asked = time.monotonic()
    ids = server.ids("client-")
    # The first read is counted, in case the server has put work off until then.
    seconds = time.monotonic() - asked
    seconds += max(each.closed for each in accounts) - min(each.began for each in accounts)

    points = contents.CLIENTS * calls * len(work.METRICS)
    lost, extra = _lost_and_extra(server, ids, calls)
    errors = Counter(error for account in accounts for error in account.errors)
    warnings = Counter(warning for account in accounts for warning in account.warnings)
    for message, count in (*errors.most_common(3), *warnings.most_common(3)):
        print(f"{server.name}, {count} times: {message}", file=sys.stderr)
    blocked = [call for account in accounts for call in account.call_seconds]
    cuts = statistics.quantiles(blocked, n=100, method="inclusive")
    row = [
        server.name,
        f"{points:,}",
        f"{(points - lost) / seconds:,.0f}",
        *(f"{call * 1e3:,.3f} ms" for call in (cuts[49], cuts[98], max(blocked))),
        *(f"{count:,}" for count in (errors.total(), warnings.total(), lost, extra)),
    ]
    return row, not lost and not extra


def _lost_and_extra(server: Server, ids: Mapping[str, str], calls: int) -> tuple[int, int]:
    lost = extra = 0
    values = [contents.client_values(number, calls) for number in range(contents.CLIENTS)]
    for metric in work.METRICS:
        curves = server.curves_in(server.ask_for_curves([*ids.values()], metric, _WHOLE_SERIES))
        for number, columns in enumerate(values):
            sent = Counter(enumerate(columns[metric]))
            stored = Counter(curves.get(ids.get(contents.client_name(number)), ()))
            lost += (sent - stored).total()
            extra += (stored - sent).total()
    return lost, extra
