"""Show an experiment as it runs: a live table on a terminal, and plain lines when piped."""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from undeterred.cli import _output, _summary
from undeterred.harness._plan import COUNTS
from undeterred.orchestration.observer import Observer
from undeterred.store.rows import ExperimentRow, State, TrialRow
from undeterred.store.store import Store
from undeterred.store.supervision import Supervision

_QUIET_SECONDS = 15
_WAITING_LINES = 10_000
_RUNNING_SHOWN = 16
_LEADERS_SHOWN = 5


@contextlib.contextmanager
def display(store: Store, experiment_id: int) -> Iterator[Observer]:
    console = Console(markup=False, highlight=False)
    with contextlib.ExitStack() as stack:
        live = None
        if console.is_terminal and not console.is_dumb_terminal:
            live = stack.enter_context(Live(console=console, auto_refresh=False, transient=True))
        observer = _Display(store, store.catalog.experiment(experiment_id), live)
        stack.callback(observer.print_waiting_lines)
        yield observer


class _Display(Observer):
    def __init__(self, store: Store, experiment: ExperimentRow, live: Live | None) -> None:
        self._store = store
        self._experiment = experiment
        self._live = live
        self._is_search = experiment.config["searcher"]["name"] != "single"
        self._lines: collections.deque[str] = collections.deque(maxlen=_WAITING_LINES)
        self._warnings_shown: set[str] = set()
        self._validations_shown: dict[int, Any] = {}
        self._last_progress = time.monotonic()
        self._was_waiting = False
        self._log = Supervision(store, experiment.id)

    def notice(self, text: str) -> None:
        self._lines.append(text)
        self.print_waiting_lines()

    def output(self, trial_id: int, rank: int | None, lines: Sequence[str]) -> None:
        """Many trials' lines would be unreadable, so a search shows only each new warning."""
        for line in lines:
            if not self._is_search:
                self._lines.append(line if rank is None else f"[rank={rank}] {line}")
            elif line.startswith("WARNING: [") and self._is_new(line.partition("] ")[2]):
                self._lines.append(f"Trial {trial_id}: {line}")

    def refresh(self, waiting_for: Sequence[int]) -> None:
        if waiting_for and not self._was_waiting:
            self._lines.append(f"Waiting for slots held by experiment {_output.cell(waiting_for)}.")
        self._was_waiting = bool(waiting_for)
        running = self._store.catalog.trials(self._experiment.id, [State.RUNNING])
        if not self._is_search:
            self._note_validations(running)
        if self._live is None and time.monotonic() - self._last_progress > _QUIET_SECONDS:
            self._last_progress = time.monotonic()
            self._lines.extend([self._tally()] if self._is_search else [])
            self._lines.extend(
                f"Trial {trial.id}: {trial.progress:.0%}, step {trial.steps_completed}  "
                + _brief(trial.latest_training)
                for trial in running
            )
        self.print_waiting_lines()
        if self._live is not None:
            with _surviving_a_closed_terminal():
                self._live.update(self._table(running), refresh=True)

    def print_waiting_lines(self) -> None:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if not lines:
            return
        with _surviving_a_closed_terminal():
            # Colours in a trial's output are read as such; nothing else in it is obeyed.
            text = Text.from_ansi("\n".join(lines))
            if self._live is None:
                print(_output.printable(text.plain), flush=True)
            else:
                self._live.console.print(text, soft_wrap=True)

    def _is_new(self, warning: str) -> bool:
        is_new = warning not in self._warnings_shown and len(self._warnings_shown) < 100
        if is_new:
            self._warnings_shown.add(warning)
        return is_new

    def _note_validations(self, trials: Sequence[TrialRow]) -> None:
        for trial in trials:
            metrics = trial.latest_validation
            if metrics and self._validations_shown.get(trial.id) != repr(metrics):
                self._validations_shown[trial.id] = repr(metrics)
                step = metrics.get("batches", trial.steps_completed)
                shown = _brief(metrics, first=self._experiment.metric)
                self._lines.append(f"Trial {trial.id} validated at step {step}: {shown}")

    def _table(self, trials: Sequence[TrialRow]) -> RenderableType:
        metric = _output.cell(self._experiment.metric)
        table = Table(box=None, pad_edge=False)
        for header in ("Trial", "State", "Progress", "", "Step", f"Best {metric}", "Training"):
            table.add_column(Text(header), no_wrap=True)
        shown = {trial.id: trial for trial in trials[:_RUNNING_SHOWN]}
        for trial_id in self._log.leaders(_LEADERS_SHOWN) if self._is_search else ():
            shown.setdefault(trial_id, self._store.catalog.trial(trial_id))
        for trial in shown.values():
            table.add_row(
                str(trial.id),
                Text(_summary.state_of(trial)),
                ProgressBar(total=1, completed=trial.progress, width=16),
                f"{trial.progress:.0%}",
                str(trial.steps_completed),
                _output.cell(trial.best_validation),
                Text(_brief(trial.latest_training, most=2)),
            )
        return Group(table, Text(self._tally())) if self._is_search else table

    def _tally(self) -> str:
        counts = self._log.count_trials()
        parts = (f"{counts[state]} {state.value.lower()}" for state in State if state in counts)
        total = max(self._experiment.planned_trials, sum(counts.values()))
        return f"Of {total} trials: {', '.join(parts)}"


def _brief(metrics: Mapping[str, Any] | None, first: str | None = None, most: int = 3) -> str:
    numbers = {k: v for k, v in (metrics or {}).items() if isinstance(v, float | int)}
    names = sorted((name for name in numbers if name not in COUNTS), key=lambda n: n != first)
    return _output.cell({name: numbers[name] for name in names[:most]})


@contextlib.contextmanager
def _surviving_a_closed_terminal() -> Iterator[None]:
    """Training must go on, or pause properly, when nobody is left to watch it."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
