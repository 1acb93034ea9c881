"""Stop a trial whose validations no longer improve."""

import logging
import math
from typing import Any

from undeterred.callbacks._metrics import watched
from undeterred.errors import InvalidExperimentException
from undeterred.harness import Callback, Trainer, arguments
from undeterred.harness.context import state_of

logger = logging.getLogger("undeterred.callbacks")


class EarlyStopping(Callback):
    """Stop a trial whose validations no longer improve. NaN and infinity never improve.

    Args:
        metric: The validation metric to watch. By default, the searcher's.
        smaller_is_better: By default the searcher's direction for its metric, and otherwise true.
        patience: How many validations in a row may fail to improve before the trial stops.
        min_delta: A value improves only if it beats the best by more than this.
    """

    def __init__(
        self,
        metric: str | None = None,
        *,
        smaller_is_better: bool | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        if smaller_is_better is not None:
            arguments.flag("smaller_is_better", smaller_is_better)
        self._metric = "" if metric is None else arguments.text("metric", metric)
        self._smaller_is_better = smaller_is_better
        self._patience = arguments.whole_number("patience", patience, least=1)
        self._min_delta = arguments.number("min_delta", min_delta, least=0)
        self._best: float | None = None
        self._misses = 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._best, self._misses = state_dict["best"], state_dict["misses"]

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        searcher = trainer.controller.env.experiment_config.get("searcher") or {}
        self._metric = self._metric or searcher.get("metric", "")
        if not self._metric:
            raise InvalidExperimentException(
                "EarlyStopping needs a metric, as this trial has no searcher.metric."
            )
        if self._smaller_is_better is None:
            is_searchers = self._metric == searcher.get("metric")
            self._smaller_is_better = searcher.get("smaller_is_better", True) or not is_searchers
        # A warm start has loaded another trial's record.
        if not state_of(trainer.context).is_resuming:
            self._best, self._misses = None, 0

    def on_validate_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        ranks = trainer.context.distributed
        # An earlier callback may have changed the chief's metrics alone.
        value = watched(self, self._metric, ranks.broadcast(metrics))
        if value is not None and self._improves(value):
            self._best, self._misses = value, 0
            return
        self._misses += 1
        if self._misses >= self._patience:
            trainer.context.set_stop_requested(True)
            if ranks.rank == 0:
                logger.info(
                    "Stopping early at step %d: %s has not %s in %d validations. Its best is %s.",
                    trainer.global_step,
                    self._metric,
                    "fallen" if self._smaller_is_better else "risen",
                    self._misses,
                    self._best,
                )

    def _improves(self, value: float) -> bool:
        if not math.isfinite(value):
            return False
        if self._best is None:
            return True
        gain = self._best - value if self._smaller_is_better else value - self._best
        return gain > self._min_delta
