"""End a trial that has diverged, before its weights are saved."""

import math
from collections.abc import Iterator
from typing import Any

from undeterred.callbacks._metrics import watched
from undeterred.errors import InvalidExperimentException, InvalidHP
from undeterred.harness import Callback, Trainer, arguments

# Neither is followed by a checkpoint, nor by a restart, which would only diverge again.
_ENDINGS = {"fail": InvalidExperimentException, "stop": InvalidHP}


class NonFiniteGuard(Callback):
    """End the trial when its training loss, or a weight about to be saved, is NaN or infinite.

    Losses are read from each report, which precedes any checkpoint, so no batch waits for a GPU.

    Args:
        metric: The name of the training loss.
        action: `"fail"` ends the trial in an error, and `"stop"` ends it as `InvalidHP` does.
    """

    def __init__(self, metric: str = "loss", *, action: str = "fail") -> None:
        self._metric = arguments.text("metric", metric)
        self._ending = _ENDINGS[arguments.choice("action", action, _ENDINGS)]

    def on_train_metrics(
        self, trainer: Trainer, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        batches = batch_metrics or [avg_metrics]
        for step, metrics in enumerate(batches, trainer.global_step - len(batches) + 1):
            value = watched(self, self._metric, metrics)
            if value is not None and not math.isfinite(value):
                raise self._ending(f"Training diverged: {self._metric} is {value} at step {step}.")

    def on_train_exception(self, trainer: Trainer, exception: BaseException) -> None:
        """End the trial at an Estimator's NaN error, which would otherwise restart it."""
        if type(exception).__name__ == "NanLossDuringTrainingError":
            message = f"Training diverged: loss is nan after step {trainer.global_step}."
            raise self._ending(message) from None

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Check the weights, since no loss has yet been computed from the last update's."""
        for name, weight in _trained_weights(trainer):
            if not weight.isfinite().all():
                raise self._ending(
                    f"Training diverged: the parameter {name} is not finite at step "
                    f"{trainer.global_step}."
                )


def _trained_weights(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    """Those of PyTorch modules. Buffers and frozen weights may hold infinity by design."""
    for model in getattr(trainer.context, "models", [trainer.controller.model]):
        if hasattr(model, "named_parameters"):
            yield from ((name, p) for name, p in model.named_parameters() if p.requires_grad)
