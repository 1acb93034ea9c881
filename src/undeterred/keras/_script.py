"""For scripts that call `fit` themselves, as an experiment's trials or on their own."""

import pickle
from pathlib import Path
from typing import Any

import keras

from undeterred import core
from undeterred.core._bridge import Bridge
from undeterred.errors import InvalidConfigurationException, InvalidExperimentException
from undeterred.harness._load_data import CODE_FOLDER
from undeterred.keras import _rates, _rng, _state, callbacks
from undeterred.store.intake.records import TRAINING, VALIDATION

_MODEL_NAME = "model_checkpoint"
_STATE_FILE = "callback_state"


class DeterminedCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Reports metrics, stores checkpoints, and ends `fit` after an epoch when asked to stop.

    The model always starts from `checkpoint`, if there is one. The count of epochs and batches
    goes on from it only if it was saved with the same `continue_id`, such as the trial's id.
    `checkpoint_epochs=0` saves only when `fit` ends.
    """

    def __init__(
        self,
        core_context: core.Context,
        checkpoint: str | None,
        continue_id: int | str,
        *,
        train_metrics_report_period: int | str = "epoch",
        checkpoint_epochs: int = 1,
    ) -> None:
        super().__init__()
        period = train_metrics_report_period
        if period != "epoch" and not (isinstance(period, int) and period > 0):
            raise ValueError(
                'train_metrics_report_period must be "epoch" or a number of batches above 0, '
                f"not {period!r}."
            )
        if not isinstance(checkpoint_epochs, int) or checkpoint_epochs < 0:
            raise ValueError(
                f"checkpoint_epochs must be a whole number, 0 or more, not {checkpoint_epochs!r}."
            )
        self._bridge = Bridge(core_context)
        if (ranks := core_context.distributed.size) > 1:
            raise InvalidConfigurationException(
                f"DeterminedCallback runs in one process, but this trial has {ranks} ranks."
            )
        self._core = core_context
        self._checkpoint = checkpoint
        self._continue_id = continue_id
        self._report_batches = period if isinstance(period, int) else None
        self._checkpoint_epochs = checkpoint_epochs
        self._epochs = self._steps = self._epoch_start = self._saved_steps = 0
        self._compiled_rate: float | None = None

    def save_model(
        self, model: keras.Model, path: str, distributed: core.DistributedContext
    ) -> None:
        """Override it, with `load_model`, to save otherwise. `path` is the start of a file name."""
        model.save_weights(path + _state.WEIGHTS_ENDING)

    def load_model(
        self, model: keras.Model, path: str, distributed: core.DistributedContext
    ) -> None:
        if not model.built:
            raise InvalidExperimentException(
                "The model has no weights to load a checkpoint into. Begin it with keras.Input, "
                "or call it once before fit."
            )
        _state.load_weights(model, Path(path + _state.WEIGHTS_ENDING))

    def on_train_begin(self, logs: Any = None) -> None:
        if self._compiled_rate is None:
            self._compiled_rate = _rates.rate_of(self.model)
        if self._checkpoint is None:
            return
        with self._core.checkpoint.restore_path(self._checkpoint) as folder:
            self.load_model(self.model, str(folder / _MODEL_NAME), self._core.distributed)
            path = folder / _STATE_FILE
            state = pickle.loads(path.read_bytes()) if path.exists() else None
        self._checkpoint = None  # Another `fit` goes on from where this one ends.
        if state is not None and state["continue_id"] == self._continue_id:
            self._steps = self._saved_steps = state["steps_completed"]
            # The attribute by which Keras's own BackupAndRestore moves the first epoch.
            self._epochs = self.model._initial_epoch = state["epoch"] + 1
            if "rng" in state:
                _rng.restore(self.model, state["rng"])
            if self._bridge.spec.is_continued:
                _rates.retune(self.model, state.get("compiled_rate"), self._compiled_rate)
        else:
            _rates.warn_if_replaced(self.model, self._compiled_rate)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epochs, self._epoch_start = epoch + 1, self._steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, `batch` leaps, and its last leap may pass the epoch's end.
        done = min(batch + 1, self.params.get("steps") or batch + 1)
        before, self._steps = self._steps, self._epoch_start + done
        if (period := self._report_batches) and self._steps // period > before // period:
            self._report(TRAINING, logs)

    def on_test_end(self, logs: Any = None) -> None:
        self._report(VALIDATION, logs)
        if self._bridge.spec.is_judged:
            self._bridge.require_searched_metrics()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._report_batches is None:
            own = {name: value for name, value in logs.items() if not name.startswith("val_")}
            self._report(TRAINING, own)
        self._bridge.report_progress(self._epochs / self.params["epochs"])
        # With training done, finishing is no slower than pausing.
        goes_on = self._epochs < self.params["epochs"] and not self.model.stop_training
        is_preempted = goes_on and self._core.preempt.should_preempt(auto_ack=False)
        is_due = self._checkpoint_epochs and self._epochs % self._checkpoint_epochs == 0
        if is_due or is_preempted:
            self._save()
        if is_preempted:
            self._core.preempt.acknowledge_preemption_signal()
            self.model.stop_training = True

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        if self._steps > self._saved_steps:
            self._save()

    def _report(self, group: str, logs: Any) -> None:
        self._bridge.report(group, self._steps, self._epochs, logs)

    def _save(self) -> None:
        metadata = {"steps_completed": self._steps, "framework": f"keras-{keras.__version__}"}
        state = {
            "epoch": self._epochs - 1,
            "steps_completed": self._steps,
            "continue_id": self._continue_id,
            "rng": _rng.capture(self.model),
            "compiled_rate": self._compiled_rate,
        }
        with self._core.checkpoint.store_path(metadata) as (folder, _):
            self.save_model(self.model, str(folder / _MODEL_NAME), self._core.distributed)
            (folder / _STATE_FILE).write_bytes(pickle.dumps(state))
            self._core._link.extract_code(folder / CODE_FOLDER)
        self._saved_steps = self._steps


class TensorBoard(callbacks.TensorBoard):
    """Keras's, writing into the trial's TensorBoard folder."""

    def __init__(self, core_context: core.Context, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.log_dir = str(core_context.train.get_tensorboard_path())
