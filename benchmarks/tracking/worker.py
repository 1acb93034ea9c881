"""One tracker's side of a measure. A turn fails unless all that was written can be read back."""

import importlib
import itertools
import random
import statistics
import subprocess
import sys
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from benchmarks.support.turns import Turns
from benchmarks.tracking import work

# A task prepares, yields once to say so, and then yields what each turn measured.
Task = Iterator[dict[str, float]]


def logging(module: str, calls: int) -> Task:
    tracker = importlib.import_module(module)
    columns = [work.noisy_loss(calls, seed) for seed in range(len(work.METRICS))]
    yield {}
    for name in _run_names():
        durations = array("d")
        with tracker.opened(name) as log:
            began = time.perf_counter()
            for step, row in enumerate(zip(*columns, strict=True)):
                values = dict(zip(work.METRICS, row, strict=True))
                called = time.perf_counter()
                log(values, step)
                durations.append(time.perf_counter() - called)
        through_close = time.perf_counter() - began
        _check(tracker.read(name, *work.METRICS), *columns)
        yield {
            "mean": statistics.fmean(durations),
            "percentile_99": statistics.quantiles(durations, n=100, method="inclusive")[-1],
            "longest": max(durations),
            "seconds_a_point": through_close / calls / len(columns),
        }


def storing(module: str, points: int) -> Task:
    clock = _TrainingClock()
    time.time = clock.now
    tracker = importlib.import_module(module)
    losses = work.noisy_loss(points)
    _write(tracker, "first", losses[:1])
    yield {}
    for name in _run_names():
        before = _stored_bytes()
        _write(tracker, name, clock.paced(losses))
        growth = _stored_bytes() - before
        _check(tracker.read(name, "loss"), losses)
        yield {"bytes_a_point": growth / points}


def reading(module: str, points: int) -> Task:
    tracker = importlib.import_module(module)
    losses = work.noisy_loss(points)
    if hasattr(tracker, "fill"):
        tracker.fill("long", losses)
    else:
        _write(tracker, "long", losses)
    tracker.read("long", "loss")  # The first call pays for lazy imports.
    yield {}
    while True:
        began = time.perf_counter()
        curves = tracker.read("long", "loss")
        seconds = time.perf_counter() - began
        _check(curves, losses)
        del curves  # Or the next turn would be charged for freeing them.
        yield {"seconds_a_point": seconds / points}


def filtering(module: str, count: int) -> Task:
    tracker = importlib.import_module(module)
    trials = work.trials(count)
    tracker.add_trials(trials)
    good = sorted(filter(work.Trial.is_good, trials), key=lambda t: t.validation_losses[-1])
    tracker.find()  # The first call pays for lazy imports.
    yield {}
    while True:
        began = time.perf_counter()
        found = tracker.find()
        seconds = time.perf_counter() - began
        if found != [trial.name for trial in good]:
            raise RuntimeError(f"The {len(found)} trials found are not the {len(good)} good ones.")
        yield {"seconds": seconds}


def opening(module: str, _size: int) -> Task:
    tracker = importlib.import_module(module)
    stamp = Path("opened-at")
    yield {}
    for name in _run_names():
        script = [sys.executable, "-m", "benchmarks.tracking.short_script", module, name, stamp]
        began = time.monotonic()
        subprocess.run(script, check=True)
        _check(tracker.read(name, "loss"), [1.0])
        yield {"seconds": float(stamp.read_text()) - began}


class _TrainingClock:
    """The real time, plus that of training steps for which nobody has to wait."""

    def __init__(self) -> None:
        self._skipped = 0.0

    def now(self) -> float:
        return time.time_ns() / 1e9 + self._skipped

    def paced(self, losses: Sequence[float]) -> Iterator[float]:
        jitter = random.Random(0)
        for loss in losses:
            self._skipped += jitter.gauss(work.STEP_SECONDS, work.STEP_DEVIATION)
            yield loss


def _write(tracker: ModuleType, name: str, losses: Iterable[float]) -> None:
    if hasattr(tracker, "write"):
        tracker.write(name, losses)
        return
    with tracker.opened(name) as log:
        for step, loss in enumerate(losses):
            log({"loss": loss}, step)


def _check(curves: Sequence[work.Curve], *columns: Sequence[float]) -> None:
    for (steps, values), written in zip(curves, columns, strict=True):
        if list(steps) != list(range(len(written))) or list(values) != list(written):
            raise RuntimeError(f"The {len(steps)} points read are not the {len(written)} written.")


def _run_names() -> Iterator[str]:
    return (f"run-{number}" for number in itertools.count())


def _stored_bytes() -> int:
    return sum(path.lstat().st_size for path in work.STORE.rglob("*") if not path.is_dir())


TASKS = {task.__name__: task for task in (logging, storing, reading, filtering, opening)}

if __name__ == "__main__":
    task_name, module, size = sys.argv[1:]
    work.STORE.mkdir()
    task = TASKS[task_name](module, int(size))
    next(task)
    turns = Turns()
    for measured in task:
        turns.hand_back(**measured)
