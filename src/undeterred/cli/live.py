"""Show an experiment as it runs: a live table on a terminal, and plain lines when piped."""

import collections
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from undeterred.catalog.rows import ExperimentRow, State, TrialRow
from undeterred.catalog.runs.reproductions import reproduction_in
from undeterred.cli import summary
from undeterred.cli.output import cell, printable
from undeterred.errors import ServerUnreachable, StorageError
from undeterred.harness.plan import COUNTS
from undeterred.orchestration.supervising.observer import Observer
from undeterred.service.operations import Service

_PRINT_SECONDS = 0.2
_POLL_SECONDS = 0.3
_QUIET_SECONDS = 15
_WAITING_LINES = 10_000
_RUNNING_SHOWN = 16
_LEADERS_SHOWN = 5


@contextlib.contextmanager
def display(service: Service, experiment_id: int) -> Iterator[Observer]:
    console = Console(markup=False, highlight=False)
    with contextlib.ExitStack() as stack:
        live = None
        if console.is_terminal and not console.is_dumb_terminal:
            live = stack.enter_context(Live(console=console, auto_refresh=False, transient=True))
        observer = _Display(service, service.catalog.experiment(experiment_id), live)
        stack.callback(observer.close)
        yield observer


class _Display(Observer):
    def __init__(self, service: Service, experiment: ExperimentRow, live: Live | None) -> None:
        self._service = service
        self._experiment = experiment
        self._live = live
        is_single = experiment.config["searcher"]["name"] == "single"
        self._is_search = not (is_single or reproduction_in(experiment))
        self._lines: collections.deque[str] = collections.deque(maxlen=_WAITING_LINES)
        self._warnings_shown: set[str] = set()
        self._last_progress = time.monotonic()
        self._was_waiting = False
        self._cursor = service.progress.validations_after(experiment.id, 0)[1]
        self._view: RenderableType = ""
        self._closing = threading.Event()
        # A pipe that nobody reads, or a frozen terminal, must not hold the supervisor up.
        self._printer = threading.Thread(target=self._keep_printing, daemon=True)
        self._printer.start()

    def close(self) -> None:
        with contextlib.suppress(StorageError):
            self._note_validations()
        self._closing.set()
        self._printer.join()

    def notice(self, text: str) -> None:
        self._lines.append(text)

    def output(self, trial_id: int, rank: int | None, lines: Sequence[str]) -> None:
        """Many trials' lines would be unreadable, so a search shows only each new warning."""
        for line in lines:
            if not self._is_search:
                self._lines.append(line if rank is None else f"[rank={rank}] {line}")
            elif line.startswith("WARNING: [") and self._is_new(line.partition("] ")[2]):
                self._lines.append(f"Trial {trial_id}: {line}")

    def refresh(self, waiting_for: Sequence[str]) -> None:
        if waiting_for and not self._was_waiting:
            self._lines.append(f"Waiting for slots held by {cell(waiting_for)}.")
        self._was_waiting = bool(waiting_for)
        running = self._service.catalog.trials(self._experiment.id, [State.RUNNING])
        self._note_validations()
        if self._live is None and time.monotonic() - self._last_progress > _QUIET_SECONDS:
            self._last_progress = time.monotonic()
            self._lines.extend([self._tally()] if self._is_search else [])
            self._lines.extend(
                f"Trial {trial.id}: {trial.progress:.0%}, step {trial.steps_completed}  "
                + _brief(trial.latest_training)
                for trial in running
            )
        if self._live is not None:
            self._view = self._table(running)

    def _keep_printing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_PRINT_SECONDS)
            with _surviving_a_closed_terminal():
                self._print_waiting_lines()
                if self._live is not None:
                    self._live.update(self._view, refresh=True)

    def _print_waiting_lines(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if not lines:
            return
        # Colours in a trial's output are read as such; nothing else in it is obeyed.
        text = Text.from_ansi("\n".join(lines))
        if self._live is None:
            print(printable(text.plain), flush=True)
        else:
            self._live.console.print(text, soft_wrap=True)

    def _is_new(self, warning: str) -> bool:
        is_new = warning not in self._warnings_shown and len(self._warnings_shown) < 100
        if is_new:
            self._warnings_shown.add(warning)
        return is_new

    def _note_validations(self) -> None:
        if not self._is_search:
            validations, self._cursor = self._service.progress.validations_after(
                self._experiment.id, self._cursor
            )
            for event in validations:
                shown = _brief(event.metrics, first=self._experiment.metric)
                self._lines.append(f"Validated at step {event.step}: {shown}")

    def _table(self, trials: Sequence[TrialRow]) -> RenderableType:
        metric = cell(self._experiment.metric)
        table = Table(box=None, pad_edge=False)
        for header in ("Trial", "State", "Progress", "", "Step", f"Best {metric}", "Training"):
            table.add_column(Text(header), no_wrap=True)
        shown = {trial.id: trial for trial in trials[:_RUNNING_SHOWN]}
        if self._is_search:
            for trial_id in self._service.progress.leaders(self._experiment.id, _LEADERS_SHOWN):
                shown.setdefault(trial_id, self._service.catalog.trial(trial_id))
        for trial in shown.values():
            table.add_row(
                str(trial.id),
                Text(summary.state_of(trial)),
                ProgressBar(total=1, completed=trial.progress, width=16),
                f"{trial.progress:.0%}",
                str(trial.steps_completed),
                cell(trial.best_validation),
                Text(_brief(trial.latest_training, most=2)),
            )
        return Group(table, Text(self._tally())) if self._is_search else table

    def _tally(self) -> str:
        counts = self._service.progress.count_trials(self._experiment.id)
        parts = (f"{counts[state]} {state.value.lower()}" for state in State if state in counts)
        total = max(self._experiment.planned_trials, sum(counts.values()))
        return f"Of {total} trials: {', '.join(parts)}"


def _brief(metrics: Mapping[str, Any] | None, first: str | None = None, most: int = 3) -> str:
    numbers = {k: v for k, v in (metrics or {}).items() if isinstance(v, float | int)}
    names = sorted((name for name in numbers if name not in COUNTS), key=lambda n: n != first)
    return cell({name: numbers[name] for name in names[:most]})


@contextlib.contextmanager
def _surviving_a_closed_terminal() -> Iterator[None]:
    """Training must go on, or pause properly, when nobody is left to watch it."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def follow(service: Service, experiment_id: int, observer: Observer) -> None:
    """Have a server run an experiment, and show it until it has ended or paused."""
    cursor = service.progress.cursor(experiment_id)
    passed_on, was_reachable = 0, True
    with _counting_interrupts() as interrupts:
        service.control.activate(experiment_id)
        while True:
            try:
                if (count := len(interrupts)) > passed_on:
                    service.control.interrupt(experiment_id, count > 1)
                    if count == 1:
                        observer.notice(
                            "Pausing at the next checkpoint. Press Ctrl-C again not to wait."
                        )
                    passed_on = count
                news = service.progress.news(experiment_id, cursor)
                cursor, was_reachable = news.cursor, True
                for line in news.lines:
                    observer.output(line.trial_id, line.rank, [line.text])
                for notice in news.notices:
                    observer.notice(notice)
                if news.is_last:
                    return
                observer.refresh(news.waiting_for)
            except ServerUnreachable as error:
                if interrupts:
                    raise ServerUnreachable(
                        f"{error} Experiment {experiment_id} may still be running."
                    ) from None
                if was_reachable:
                    observer.notice(f"{error} The experiment goes on without it. Trying again.")
                was_reachable = False
            time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _counting_interrupts() -> Iterator[list[int]]:
    """Only Ctrl-C: the server's experiment should outlive a terminal that closes."""
    interrupts: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)
