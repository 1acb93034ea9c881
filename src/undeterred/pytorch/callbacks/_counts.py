"""Record how large a trial's models are."""

import logging
from typing import Any

from undeterred.harness import Trainer
from undeterred.pytorch.callbacks._trial import TorchCallback, parameter_names

logger = logging.getLogger("undeterred.pytorch")


class ParameterCounts(TorchCallback):
    """Keep the `total` and `trainable` counts in the trial's metadata, under `parameters`.

    Shared weights count once. The counts follow layers that are lazy, or unfrozen later.
    """

    def __init__(self) -> None:
        self._recorded: dict[str, int] = {}

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        self._recorded = {}
        self._record(trainer)

    def on_train_metrics(self, trainer: Trainer, *_: Any) -> None:
        self._record(trainer)

    def _record(self, trainer: Trainer) -> None:
        parameters = parameter_names(self._context)
        total = sum(p.numel() for p in parameters)
        trainable = sum(p.numel() for p in parameters if p.requires_grad)
        counts = {"total": total, "trainable": trainable}
        if counts != self._recorded and self._is_chief:
            self._recorded = counts
            trainer.run.set_metadata({"parameters": counts})
            logger.info("%s parameters, of which %s are trainable.", f"{total:,}", f"{trainable:,}")
