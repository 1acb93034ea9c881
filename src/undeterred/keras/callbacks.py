"""Keras callbacks that know of a trial's workloads, for `TFKerasTrial.keras_callbacks`."""

import logging
from typing import Any

import keras

__all__ = ["Callback", "EarlyStopping", "ReduceLROnPlateau", "TensorBoard"]

logger = logging.getLogger("undeterred.keras")


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback with further hooks, for workloads and checkpoints.

    Its `on_test_end` is given the validation metrics as they are reported, with `val_`.
    """

    def on_train_workload_begin(
        self, total_batches_trained: int, batches_requested: int | None, logs: dict[str, Any]
    ) -> None:
        """Called before `batches_requested` more batches are trained."""

    def on_train_workload_end(self, total_batches_trained: int, logs: dict[str, Any]) -> None:
        """Called after the last batch before a training report."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """Called once `checkpoint_dir` is written. Files added now are stored."""

    def get_state(self) -> Any:
        """Return anything that can be pickled, for a checkpoint to keep."""

    def load_state(self, state: Any) -> None:
        """Take back, on a resume, the `state` that `get_state` returned."""


class _CountingValidations(Callback):
    """Makes one of Keras's callbacks take each validation for an epoch."""

    test_end_count = 0

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None: ...

    def on_test_end(self, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(self.test_end_count, logs)
        self.test_end_count += 1


class EarlyStopping(_CountingValidations, keras.callbacks.EarlyStopping):  # type: ignore[misc]
    """Keras's `EarlyStopping`, with `patience` counted in validations."""


class ReduceLROnPlateau(_CountingValidations, keras.callbacks.ReduceLROnPlateau):  # type: ignore[misc]
    """Keras's `ReduceLROnPlateau`, with `patience` and `cooldown` counted in validations."""


class TensorBoard(keras.callbacks.TensorBoard):  # type: ignore[misc]
    """Keras's `TensorBoard`, writing into the trial's folder.

    `log_dir` is ignored, and `args` and `kwargs` are passed on.
    """

    def __init__(self, log_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        if log_dir is not None:
            logger.warning("log_dir is ignored: events go into the trial's TensorBoard folder.")
        super().__init__("", *args, **kwargs)
