"""Time whole commands, among them random searches of one-batch trials."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.support.contender import Start
from benchmarks.support.results import trials_in
from benchmarks.support.workspace import Workspace, workspace

NO_OP = {"entrypoint": "undeterred.harness.noop:NoOpTrial", "metric": "validation_error"}


def time_command(start: Start, check: Callable[[Workspace], None] = lambda _: None) -> float:
    with workspace() as space:
        began = time.perf_counter()
        space.wait(start(space))
        seconds = time.perf_counter() - began
        check(space)
    return seconds


def time_search(
    trials: int,
    at_a_time: int,
    *,
    entrypoint: str,
    metric: str,
    code: Path | None = None,
    **hyperparameters: Any,
) -> float:
    """Each trial trains, validates and saves once."""
    config = {
        "entrypoint": entrypoint,
        "hyperparameters": {
            "rate": {"type": "double", "minval": 0, "maxval": 1},
            **hyperparameters,
        },
        "searcher": {
            "name": "random",
            "metric": metric,
            "max_trials": trials,
            "max_concurrent_trials": at_a_time,
            "max_length": {"batches": 1},
        },
    }

    def check(space: Workspace) -> None:
        completed = sum(trial.state.name == "COMPLETED" for trial in trials_in(space))
        if completed != trials:
            raise RuntimeError(f"Only {completed} of {trials} trials completed.")

    return time_command(lambda space: space.run_experiment(config, code, at_a_time), check)
