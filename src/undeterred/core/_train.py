"""Report metrics, progress and metadata."""

import enum
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from undeterred.journal import records
from undeterred.runtime.attempt import Attempt
from undeterred.runtime.tensorboard import TensorboardMode
from undeterred.tracking import settings
from undeterred.tracking.values import checked_group


class EarlyExitReason(enum.Enum):
    INVALID_HP = "EXITED_REASON_INVALID_HP"


class TrainContext:
    """A report survives `kill -9` once its call has returned."""

    def __init__(self, attempt: Attempt) -> None:
        self._link = attempt.link
        self._rank = attempt.ranks.rank
        self._tensorboard = attempt.tensorboard
        self._reporter = attempt.reporter
        # TEMPORARY
        self._report = attempt.reporter.report
        self._searched_value = attempt.reporter.searched_value
        self._take_over_search = attempt.reporter.take_over_search
        # END

    def report_training_metrics(
        self,
        steps_completed: int,
        metrics: Mapping[str, Any],
        batch_metrics: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        self._reporter.report(records.TRAINING, steps_completed, metrics, batch_metrics)

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        self.report_metrics(records.VALIDATION, steps_completed, metrics)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        """Reports for one step and group merge, but may not change a value."""
        self._reporter.report(checked_group(group), steps_completed, metrics)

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
        self._tensorboard.upload(selector, mangler, self._rank)
