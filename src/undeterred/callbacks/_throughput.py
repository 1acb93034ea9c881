"""Measure how fast a trial trains, and how long it waits for its data."""

import contextlib
import logging
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from undeterred.harness import Callback, Trainer, arguments
from undeterred.harness.context import state_of

logger = logging.getLogger("undeterred.callbacks")


@dataclass
class _Lap:
    """A stretch of nothing but training, which ends at a report."""

    first_step: int
    started: float
    idle_since: float
    # Both stay None under a controller that fires no hooks for batches.
    waited: float | None = None
    samples: int | None = None


class Throughput(Callback):
    """At each report, log batches and samples a second, and the share of time spent on data.

    Validations, checkpoints and the time between attempts are not counted.

    Args:
        smoothing: The weight that earlier reports keep in the smoothed rates.
    """

    _optional_hooks = ("on_train_batch_start", "on_train_batch_end")

    def __init__(self, *, smoothing: float = 0.6) -> None:
        self._smoothing = arguments.number("smoothing", smoothing, least=0, below=1)
        self._rates: dict[str, dict[str, float]] = {}
        self._lap: _Lap | None = None
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        return {"rates": dict(self._rates)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._rates = dict(state_dict["rates"])

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if not state_of(trainer.context).is_resuming:
            self._rates = {}

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._begin_lap(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, model: Any, batch: Any, batch_idx: int
    ) -> None:
        if lap := self._lap:
            lap.waited = (lap.waited or 0.0) + perf_counter() - lap.idle_since
            if (length := _length_of(batch, trainer)) is not None:
                lap.samples = (lap.samples or 0) + length * trainer.context.distributed.size

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._lap:
            self._lap.idle_since = perf_counter()
        else:
            self._begin_lap(trainer)

    def on_train_metrics(self, trainer: Trainer, *_: Any) -> None:
        """The report has waited for the GPU, so the lap's work is done and not only queued."""
        if (lap := self._lap) and (batches := trainer.global_step - lap.first_step):
            seconds = perf_counter() - lap.started
            values = self._advance("batches_per_second", batches, seconds)
            if samples := lap.samples or self._nominal_samples(trainer, batches):
                values |= self._advance("samples_per_second", samples, seconds)
            if lap.waited is not None:
                values["data_wait_share"] = lap.waited / seconds
            trainer.run.log(values)
        self._begin_lap(trainer)

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Stop timing until the next batch's end, report or segment.

        The hooks that mark the end of a save would keep it from running in the background.
        """
        self._lap = None

    def _begin_lap(self, trainer: Trainer) -> None:
        now = perf_counter()
        self._lap = _Lap(trainer.global_step, started=now, idle_since=now)

    def _advance(self, name: str, count: int, seconds: float) -> dict[str, float]:
        latest = count / seconds
        before = self._rates.get(name, {"count": 0, "seconds": 0.0, "smoothed": latest})
        rate = self._rates[name] = {
            "count": before["count"] + count,
            "seconds": before["seconds"] + seconds,
            "smoothed": latest + self._smoothing * (before["smoothed"] - latest),
        }
        overall = rate["count"] / rate["seconds"]
        return {f"{name}/smoothed": rate["smoothed"], f"{name}/overall": overall}

    def _nominal_samples(self, trainer: Trainer, batches: int) -> int | None:
        size = trainer.controller.env.hparams.get("global_batch_size")
        if isinstance(size, int):
            return batches * size
        if not self._has_warned and trainer.controller.is_chief:
            self._has_warned = True
            logger.warning(
                "Throughput cannot count samples. Set the hyperparameter global_batch_size."
            )
        return None


def _length_of(batch: Any, trainer: Trainer) -> int | None:
    if measure := getattr(trainer.trial, "get_batch_length", None):
        with contextlib.suppress(TypeError):  # How it says that it cannot tell.
            return int(measure(batch))
    return None
