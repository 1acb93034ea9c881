"""Report metrics, progress and metadata."""

import enum
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.core._distributed import DistributedContext
from undeterred.core._tensorboard import Tensorboard, TensorboardMode
from undeterred.journal import records
from undeterred.link.base import Link
from undeterred.system.packing import is_long
from undeterred.tracking import Run, search_metric, settings
from undeterred.tracking.values import checked_group, checked_name, checked_step, plain

logger = logging.getLogger("undeterred.core")

# How many of the latest reports are remembered, to catch one that changes a value.
_REMEMBERED_REPORTS = 1000


class EarlyExitReason(enum.Enum):
    INVALID_HP = "EXITED_REASON_INVALID_HP"


class TrainContext:
    """A report survives `kill -9` once its call has returned."""

    def __init__(
        self, link: Link, distributed: DistributedContext, tensorboard: Tensorboard, run: Run
    ) -> None:
        self._run = run
        self._search_metric = search_metric.of(link)
        self._link = link
        self._distributed = distributed
        self._tensorboard = tensorboard
        self._reported: dict[tuple[str, int], dict[str, Any]] = {}
        self._unstorable: set[str] = set()
        # How far training has got, for results that come without a step of their own.
        self._last_step = link.spec.steps_completed

    def report_training_metrics(
        self,
        steps_completed: int,
        metrics: Mapping[str, Any],
        batch_metrics: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._report(records.TRAINING, steps_completed, metrics, batch_metrics)

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        self.report_metrics(records.VALIDATION, steps_completed, metrics)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        """Reports for one step and group merge, but may not change a value."""
        self._report(checked_group(group), steps_completed, metrics)

    def report_progress(self, progress: float) -> None:
        if not 0 <= progress <= 1:
            raise ValueError(f"progress must be from 0 to 1, not {progress}.")
        self._link.append(records.Progress(float(progress)))

    def set_status(self, status: str) -> None:
        self._link.append(records.Status(str(status)))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Replace the trial's metadata."""
        self._link.append(records.Metadata(settings.as_dict(metadata), replace=True))

    def get_metadata(self) -> dict[str, Any]:
        return self._link.metadata()

    def report_early_exit(self, reason: EarlyExitReason) -> None:
        message = f"The trial reported {EarlyExitReason(reason).name}."
        self._link.append(records.Ended(time.time(), records.Outcome.INVALID_HP, message))

    def get_experiment_best_validation(self) -> float | None:
        return self._link.best_to_beat()

    def get_tensorboard_path(self) -> Path:
        return self._tensorboard.path()

    def upload_tensorboard_files(
        self,
        selector: Callable[[Path], bool] = lambda _: True,
        mangler: Callable[[Path, int], Path] = lambda path, _: path,
    ) -> None:
        if self._tensorboard.mode is not TensorboardMode.MANUAL:
            raise RuntimeError("upload_tensorboard_files is only for TensorboardMode.MANUAL.")
        self._tensorboard.upload(selector, mangler, self._distributed.rank)

    def _report(
        self,
        group: str,
        step: int,
        metrics: Mapping[str, Any],
        batch_metrics: Sequence[Mapping[str, Any]] | None = None,
        columns: dict[str, records.Column] | None = None,
    ) -> None:
        step = checked_step(step)
        earlier = self._reported.get((group, step), {})
        values = self._storable(metrics)
        for name in values.keys() & earlier.keys():
            # Compared as text, under which NaN equals itself.
            differs = values[name] != earlier[name] and repr(values[name]) != repr(earlier[name])
            if differs and values[name] is not None:
                raise ValueError(
                    f"The {group} metric {name!r} was reported as {earlier[name]!r} at step "
                    f"{step}, and cannot become {values[name]!r}."
                )
            del values[name]
        batches = None if batch_metrics is None else [self._storable(b) for b in batch_metrics]
        columns = {checked_name(name): column for name, column in (columns or {}).items()}
        self._link.report(records.Report(group, step, time.time(), values, batches, columns))
        if group in (records.TRAINING, records.VALIDATION):
            self._last_step = step
        self._reported[group, step] = earlier | {n: v for n, v in values.items() if v is not None}
        if len(self._reported) > _REMEMBERED_REPORTS:
            del self._reported[next(iter(self._reported))]
        self._tensorboard.write(group, step, values)
        if not self._link.spec.managed:
            logger.info("%s metrics at step %d: %s", group, step, values)
        if self._search_metric:
            in_loop = self._run._clock is not None
            self._search_metric.take_reported(self._link, group, step, values, in_loop=in_loop)

    def _searched_value(self, validation: Mapping[str, Any]) -> Any:
        """The value of `searcher.metric` by which a validation will be judged, if it has one."""
        return self._search_metric.value_for(validation) if self._search_metric else None

    def _take_over_search(self) -> set[str]:
        """Have the searcher hear only of reports. Return the names that validations need."""
        if self._search_metric is None:
            return set()
        self._search_metric.is_reported = True
        return self._search_metric.needed_in_validations()

    def _has_validated(self, name: str) -> bool:
        reports = self._reported.items()
        return any(group == records.VALIDATION and name in seen for (group, _), seen in reports)

    def _storable(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name, value in metrics.items():
            try:
                # A series holds floats.
                values[checked_name(name)] = float(value) if is_long(value) else plain(value)
            except (TypeError, OverflowError) as error:
                if name not in self._unstorable:
                    self._unstorable.add(name)
                    logger.warning("The metric %r is left out, as %s.", name, error)
        return values
