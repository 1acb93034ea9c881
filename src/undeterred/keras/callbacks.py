"""Keras callbacks that know of a trial's workloads, for `TFKerasTrial.keras_callbacks`."""

import logging
from typing import Any

import keras

__all__ = ["Callback", "EarlyStopping", "ReduceLROnPlateau", "TensorBoard"]

logger = logging.getLogger("undeterred.keras")


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    """Its `on_test_end` is given the validation metrics as they are reported, with `val_`."""

    def on_train_workload_begin(
        self, total_batches_trained: int, batches_requested: int | None, logs: dict[str, Any]
    ) -> None: ...

    def on_train_workload_end(self, total_batches_trained: int, logs: dict[str, Any]) -> None: ...

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """Files that are added to the folder are stored with the checkpoint."""

    def get_state(self) -> Any:
        """Anything that can be pickled. A resume hands it to `load_state`."""

    def load_state(self, state: Any) -> None: ...


class _CountingValidations(Callback):
    """Makes one of Keras's callbacks take each validation for an epoch."""

    test_end_count = 0

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None: ...

    def on_test_end(self, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(self.test_end_count, logs)
        self.test_end_count += 1


class EarlyStopping(_CountingValidations, keras.callbacks.EarlyStopping):  # type: ignore[misc]
    """Keras's, with `patience` counted in validations."""


class ReduceLROnPlateau(_CountingValidations, keras.callbacks.ReduceLROnPlateau):  # type: ignore[misc]
    """Keras's, with `patience` and `cooldown` counted in validations."""


class TensorBoard(keras.callbacks.TensorBoard):  # type: ignore[misc]
    """Keras's, writing into the trial's TensorBoard folder."""

    def __init__(self, log_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        if log_dir is not None:
            logger.warning("log_dir is ignored: events go into the trial's TensorBoard folder.")
        super().__init__("", *args, **kwargs)
