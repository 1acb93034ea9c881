"""Trace a few training batches with `torch.profiler`."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.harness import Trainer, arguments
from undeterred.harness.context import state_of
from undeterred.pytorch.callbacks._trial import TorchCallback

logger = logging.getLogger("undeterred.pytorch")


class Profiler(TorchCallback):
    """Trace the chief's `steps` batches after `start_step`, once in a trial's life.

    The Chrome trace becomes the artifact `trace-<start_step>`. The three flags are those of
    `torch.profiler.profile`.
    """

    def __init__(
        self,
        *,
        start_step: int = 10,
        steps: int = 5,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
    ) -> None:
        self._start_step = arguments.whole_number("start_step", start_step, least=0)
        self._steps = arguments.whole_number("steps", steps, least=1)
        self._options: dict[str, Any] = {
            "record_shapes": arguments.flag("record_shapes", record_shapes),
            "profile_memory": arguments.flag("profile_memory", profile_memory),
            "with_stack": arguments.flag("with_stack", with_stack),
        }
        self._name = f"trace-{start_step}"
        self._is_done = False
        self._profile: torch.profiler.profile | None = None
        self._first_step = 0
        self._tracing = ExitStack()
        self._batch = ExitStack()

    def state_dict(self) -> dict[str, Any]:
        return {"stored": self._name if self._is_done else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._is_done = state_dict["stored"] == self._name

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if self._context.profiler is not None:
            raise InvalidExperimentException("Profiler cannot run beside context.set_profiler.")
        self._is_done &= state_of(trainer.context).is_resuming
        if not self._is_chief:
            return
        link = state_of(self._context).attempt.link
        # An attempt may have stored the trace, and died before its next checkpoint.
        if link.spec.number > 1 and self._name in link.metadata():
            self._is_done = True
        if self._start_step >= trainer.loop.max_steps:
            logger.warning("Profiler's start_step, %d, is past the last batch.", self._start_step)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._is_done or trainer.global_step < self._start_step or not self._is_chief:
            return
        step = trainer.global_step + 1
        if self._profile is None:
            self._profile = self._tracing.enter_context(torch.profiler.profile(**self._options))
            self._first_step = step
        self._batch.enter_context(torch.profiler.record_function(f"step {step}"))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._batch.close()
        if trainer.global_step + 1 - self._first_step == self._steps:
            self._store(trainer)

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        self._store(trainer)

    def finalize(self) -> None:
        self._stop()

    def _stop(self) -> torch.profiler.profile | None:
        self._batch.close()
        self._tracing.close()
        profile, self._profile = self._profile, None
        return profile

    def _store(self, trainer: Trainer) -> None:
        if (profile := self._stop()) is None:
            return
        window = {"first_step": self._first_step, "last_step": trainer.global_step}
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, f"{self._name}.json")
            profile.export_chrome_trace(str(trace))
            trainer.run.log_artifact(self._name, trace, metadata=window)
        trainer.run.set_metadata({self._name: window})
        self._is_done = True
