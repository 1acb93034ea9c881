"""A trial that needs no framework: the smallest whole controller, and a stand-in for tests.

Name it as `entrypoint: undeterred.harness.noop:NoOpTrial`. It reports `loss` and
`validation_error` as `metrics_base ** steps`, where a step is one training workload.
"""

import json
import os
import random
import signal
import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from undeterred import util, workload
from undeterred.harness import CallbackTrialController, Trial

_STATE_FILE = "no_op_checkpoint"
_DIRECTIONS = {"decreasing": 1, "increasing": -1, "constant": 0}


@dataclass(frozen=True)
class Settings:
    """The hyperparameters that the trial reads. It is free to be given others."""

    metrics_base: float = 0.9
    metrics_progression: str = "decreasing"
    training_batch_seconds: float = 0
    validation_seconds: float = 0
    save_checkpoint_seconds: float = 0
    load_checkpoint_seconds: float = 0
    request_stop: bool = False
    # The chance that any one workload raises.
    chaos_probability: float = 0
    # In the first `failing_attempts` attempts, this step raises, or with `fail_by_kill` dies.
    fail_at_step: int | None = None
    failing_attempts: int = 1
    fail_by_kill: bool = False


class NoOpController(CallbackTrialController):
    """A controller that trains nothing, and reports made-up metrics."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = self.env.hparams
        self.settings = Settings(
            **{f.name: given[f.name] for f in fields(Settings) if f.name in given}
        )
        self.steps = 0

    def train_for_step(self, step_id: int, num_batches: int) -> workload.Response:
        self._pass_time(self.settings.training_batch_seconds * num_batches)
        self.steps += 1
        self._fail_if_asked()
        metrics = util.make_metrics(num_batches, [{"loss": self._metric()}] * num_batches)
        return self._answer(metrics)

    def compute_validation_metrics(self, step_id: int) -> workload.Response:
        self._pass_time(self.settings.validation_seconds)
        return self._answer({"validation_metrics": {"validation_error": self._metric()}})

    def save(self, path: Path) -> None:
        if self.is_chief:
            (path / _STATE_FILE).write_text(json.dumps({"steps": self.steps}))
        self._pass_time(self.settings.save_checkpoint_seconds)

    def load(self, path: Path) -> None:
        self._pass_time(self.settings.load_checkpoint_seconds)
        self.steps = json.loads((path / _STATE_FILE).read_text())["steps"]

    def _metric(self) -> float:
        direction = _DIRECTIONS[self.settings.metrics_progression]
        return float(self.settings.metrics_base ** (direction * self.steps if direction else 1))

    def _answer(self, metrics: workload.Metrics) -> workload.Response:
        answer = metrics if self.is_chief else workload.Skipped()
        return util.wrap_metrics(answer, self.settings.request_stop)

    def _pass_time(self, seconds: float) -> None:
        time.sleep(seconds)
        # Not the seeded generator, or every attempt would fail at the same place.
        if random.SystemRandom().random() < self.settings.chaos_probability:
            raise RuntimeError("Failing by chance, as chaos_probability asks.")

    def _fail_if_asked(self) -> None:
        attempt = int(os.environ.get("DET_TRIAL_RUN_ID", 1))
        if self.steps == self.settings.fail_at_step and attempt <= self.settings.failing_attempts:
            if self.settings.fail_by_kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError(f"Failing at step {self.steps}, as fail_at_step asks.")


class NoOpTrial(Trial):
    """A trial that needs no framework, for trying out a config or a searcher."""

    trial_controller_class = NoOpController
