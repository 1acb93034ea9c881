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
    """Why a trial ends early: `INVALID_HP` says that its hyperparameters are unusable."""

    INVALID_HP = "EXITED_REASON_INVALID_HP"


class TrainContext:
    """Reports metrics, progress and metadata. A report survives `kill -9` once it has returned."""

    def __init__(self, attempt: Attempt) -> None:
        self._link = attempt.link
        self._rank = attempt.ranks.rank
        self._tensorboard = attempt.tensorboard
        self._reporter = attempt.reporter

    def report_training_metrics(
        self,
        steps_completed: int,
        metrics: Mapping[str, Any],
        batch_metrics: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Report `metrics` at `steps_completed` in the group `training`: see `report_metrics`.

        `batch_metrics` is a list with a dict for each batch.
        """
        self._reporter.report(records.TRAINING, steps_completed, metrics, batch_metrics)

    def report_validation_metrics(self, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        """Report `metrics` at `steps_completed` in the group `validation`, for the searcher."""
        self.report_metrics(records.VALIDATION, steps_completed, metrics)

    def report_metrics(self, group: str, steps_completed: int, metrics: Mapping[str, Any]) -> None:
        """Report metrics. Reports for one step and group merge, but may not change a value.

        Args:
            group: A name that is not empty and has no dot.
            steps_completed: The step that they belong to.
            metrics: Values by name. Arrays and tensors become numbers or nested lists, and what
                cannot be stored is left out with a warning.
        """
        self._reporter.report(checked_group(group), steps_completed, metrics)

    def report_progress(self, progress: float) -> None:
        """Report the trial's `progress`, from 0 to 1."""
        if not 0 <= progress <= 1:
            raise ValueError(f"progress must be from 0 to 1, not {progress}.")
        self._link.append(records.Progress(float(progress)))

    def set_status(self, status: str) -> None:
        """Set the trial's `status`, which is free text."""
        self._link.append(records.Status(str(status)))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Replace all of the trial's metadata with `metadata`."""
        self._link.append(records.Metadata(settings.as_dict(metadata), replace=True))

    def get_metadata(self) -> dict[str, Any]:
        """The trial's metadata."""
        return self._link.metadata()

    def report_early_exit(self, reason: EarlyExitReason) -> None:
        """Record the `reason` for ending, as raising `InvalidHP` does, but do not exit."""
        message = f"The trial reported {EarlyExitReason(reason).name}."
        self._link.append(records.Ended(time.time(), records.Outcome.INVALID_HP, message))

    def get_experiment_best_validation(self) -> float | None:
        """The experiment's best finite value of the search metric, or None."""
        return self._link.best_to_beat()

    def get_tensorboard_path(self) -> Path:
        """The folder for this trial's TensorBoard files."""
        return self._tensorboard.path()

    def upload_tensorboard_files(
        self,
        selector: Callable[[Path], bool] = lambda _: True,
        mangler: Callable[[Path, int], Path] = lambda path, _: path,
    ) -> None:
        """Keep files of the TensorBoard folder. It is only for `TensorboardMode.MANUAL`.

        Args:
            selector: Takes a file's path, and says whether to keep it.
            mangler: Takes its relative path and the rank, and gives the path to keep it under.
        """
        if self._tensorboard.mode is not TensorboardMode.MANUAL:
            raise RuntimeError("upload_tensorboard_files is only for TensorboardMode.MANUAL.")
        self._tensorboard.upload(selector, mangler, self._rank)
