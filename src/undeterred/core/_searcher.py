"""The older way for a script to learn how long to train: one operation, of `max_length`."""

import enum
from collections.abc import Callable, Iterator
from typing import Any

from undeterred.core._train import TrainContext
from undeterred.runtime.attempt import Attempt


class Unit(enum.Enum):
    """What `searcher.max_length` counts."""

    BATCHES = "BATCHES"
    RECORDS = "RECORDS"
    EPOCHS = "EPOCHS"


class SearcherMode(enum.Enum):
    """Who calls `operations`: all ranks, or the chief alone."""

    WorkersAskChief = "WORKERS_ASK_CHIEF"
    ChiefOnly = "CHIEF_ONLY"


class SearcherOperation:
    """A request to train until `length`, in the searcher's unit."""

    def __init__(
        self, length: int, train: TrainContext, rank: int, complete: Callable[[Any], None]
    ) -> None:
        self.length = length
        self._train = train
        self._rank = rank
        self._complete = complete

    def report_progress(self, length: float) -> None:
        """Report the `length` trained so far. Only the chief may call it."""
        self._require_chief("report_progress")
        self._train.report_progress(min(length / self.length, 1.0))

    def report_completed(self, searcher_metric: Any) -> None:
        """Complete the operation, which the chief must do once.

        `searcher_metric` is recorded as a validation at the last step reported, unless the script
        has reported the search metric in one.
        """
        self._require_chief("report_completed")
        self._complete(searcher_metric)

    def _require_chief(self, method: str) -> None:
        if self._rank != 0:
            raise RuntimeError(f"Only the chief may call {method}.")


class SearcherContext:
    """Tells a script how long to train. It is `context.searcher`."""

    def __init__(self, attempt: Attempt, train: TrainContext) -> None:
        self._link = attempt.link
        self._rank = attempt.ranks.rank
        self._reporter = attempt.reporter
        self._train = train
        self._settings = attempt.spec.config.get("searcher") or {}

    def operations(
        self, searcher_mode: SearcherMode = SearcherMode.WorkersAskChief, auto_ack: bool = True
    ) -> Iterator[SearcherOperation]:
        """Yield one operation, whose length is `searcher.max_length`, or 1 in a plain script.

        `searcher_mode` says which ranks call this. `auto_ack` has no effect.
        """
        if SearcherMode(searcher_mode) is SearcherMode.ChiefOnly and self._rank != 0:
            raise RuntimeError("Only the chief may call operations in SearcherMode.ChiefOnly.")
        length = self._settings.get("max_length") if self._link.spec.managed else 1
        if length is None:
            raise ValueError("searcher.operations needs searcher.max_length in the config.")
        if isinstance(length, dict):
            (length,) = length.values()
        metric, is_completed = self._settings.get("metric"), False

        def complete(value: Any) -> None:
            nonlocal is_completed
            if is_completed:
                raise RuntimeError("report_completed may be called only once.")
            is_completed = True
            if metric and not self._reporter.has_validated(metric):
                self._train.report_validation_metrics(self._reporter.last_step, {metric: value})

        yield SearcherOperation(length, self._train, self._rank, complete)
        if self._rank == 0 and not is_completed and not self._link.preemption_requested():
            raise RuntimeError("The chief must call report_completed on each operation.")

    def get_configured_units(self) -> Unit | None:
        """The unit of `searcher.max_length`, or None for a bare number."""
        length = self._settings.get("max_length")
        return Unit(next(iter(length)).upper()) if isinstance(length, dict) else None

    def acknowledge_out_of_ops(self) -> None:
        """Does nothing, as in Determined: a trial that exits after its operation is complete."""
