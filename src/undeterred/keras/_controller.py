"""Carry out workloads for a `TFKerasTrial`, from inside one call of `fit`."""

import contextlib
import dataclasses
import logging
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import keras

from undeterred import util, workload
from undeterred.errors import (
    InvalidConfigurationException,
    InvalidExperimentException,
    WorkerFinishedGracefully,
)
from undeterred.harness import EnvContext, Trainer, TrialController, _load_data
from undeterred.harness._hooks import INSIDE_STEPS
from undeterred.keras import _rates, _rng, _state, callbacks
from undeterred.keras._audience import Audience
from undeterred.keras._context import TFKerasTrialContext
from undeterred.keras._feed import Feed, Place, samples_in
from undeterred.keras._sources import source_of
from undeterred.keras._validation import validate
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.keras")

_Kind = workload.Workload.Kind


@dataclasses.dataclass
class _Training:
    """A training workload that is under way."""

    last_step: int
    respond: workload.ResponseFunc
    metrics: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    times: list[float] = dataclasses.field(default_factory=list)


class TFKerasTrialController(TrialController):
    """`fit` runs one endless epoch, and its hooks stop between batches to serve other workloads.

    Training goes on from the random state that its last batch left, whatever happened since.
    """

    context: TFKerasTrialContext
    _training: _Training
    _unfired_hooks = INSIDE_STEPS

    def __init__(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self.env.trainer is not None
        self.trial, self._trainer = trial, self.env.trainer
        self._fire = self._trainer.hooks.fire
        self.model = trial.build_model()
        self._check_trial()
        self._compiled_rate = _rates.rate_of(self.model)
        self.train_dataloader = trial.build_training_data_loader()
        self.val_dataloader = trial.build_validation_data_loader()
        self._audience = Audience(trial.keras_callbacks())
        context, options = self.context, self.context._fit
        training = source_of(
            self.train_dataloader, context, "build_training_data_loader", shuffle=options.shuffle
        )
        self._validation = source_of(
            self.val_dataloader, context, "build_validation_data_loader", shuffle=False
        )
        self.epoch_length = training.length
        self._resumed = self._read_state()
        start = Place(*self._resumed["data"]) if self._resumed else Place()
        self._feed = Feed.for_training(training, start, options.class_weight)
        if not self.model.built:  # Or there would be no weights to load, or to save at step 0.
            self.model(keras.tree.map_structure(_as_tensor, self._feed.upcoming()[0]))
        self._rng: dict[str, Any] | None = None
        self._has_begun = False

    @staticmethod
    def pre_execute_hook(env: EnvContext, hvd_config: Any) -> None:
        if (slots := env.experiment_config.get("resources", {}).get("slots_per_trial", 1)) > 1:
            raise InvalidConfigurationException(
                f"A TFKerasTrial runs on one slot, but resources.slots_per_trial is {slots}."
            )
        if (backend := keras.backend.backend()) not in ("torch", "tensorflow"):
            raise InvalidConfigurationException(
                f"A TFKerasTrial needs KERAS_BACKEND to be torch or tensorflow, not {backend}."
            )
        keras.utils.set_random_seed(env.trial_seed)

    @classmethod
    def from_trial(cls, trial_inst: Any, *args: Any, **kwargs: Any) -> "TFKerasTrialController":
        return cls(trial_inst, *args, **kwargs)

    def run(self) -> None:
        hooks = keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: self._serve_until_training(),
            on_train_batch_begin=lambda index, logs: self._begin_batch(),
            on_train_batch_end=lambda index, logs: self._end_batch(logs),
        )
        with contextlib.closing(self._feed), contextlib.suppress(WorkerFinishedGracefully):
            self.model.fit(self._feed.for_keras(), callbacks=[hooks], shuffle=False, verbose=0)

    def _begin(self) -> None:
        """Called once the plan is measured, and before a checkpoint's state is loaded."""
        if self._has_begun:
            return
        self._has_begun = True
        for listener in self._audience.listeners:
            if isinstance(listener, callbacks.TensorBoard):
                listener.log_dir = str(self.context._core.train.get_tensorboard_path())
        steps = self.epoch_length
        epochs = -(-self._trainer.loop.max_steps // steps) if steps else 1
        self._audience.tell("set_model", self.model)
        self._audience.tell("set_params", {"verbose": 0, "epochs": epochs, "steps": steps})
        self._audience.tell("on_train_begin", {})

    def _serve_until_training(self) -> None:
        for order, args, respond in self.workloads:
            self._begin()
            self._rewind_rng()
            match order.kind:
                case _Kind.RUN_STEP:
                    step = self._trainer.global_step
                    self._training = _Training(step + order.num_batches, respond)
                    self._audience.tell_ours("on_train_workload_begin", step, order.num_batches, {})
                    return
                case _Kind.COMPUTE_VALIDATION_METRICS:
                    respond(self._validate())
                case _Kind.CHECKPOINT_MODEL:
                    respond(self._save(args[0]))
                case _Kind.TERMINATE:
                    self._audience.end_training()
                    respond(workload.Skipped())
                    raise WorkerFinishedGracefully

    def _begin_batch(self) -> None:
        if not self._training.metrics:
            self._rewind_rng()  # As `fit` opens its data, it draws a seed.
            if keras.backend.backend() == "torch":
                self.model.train()  # `evaluate` leaves PyTorch's modules in their other mode.
        epoch, index = self._epoch_and_index()
        self._batch = batch = self._feed.take()
        self.model.reset_metrics()  # Keras's logs are running means, and we want each batch's own.
        self._audience.begin_batch(epoch, index)
        if index == 0:
            self._fire("on_train_epoch_start", self.model, epoch)
        self._fire("on_train_batch_start", self.model, batch, self._index_in_segment())
        self._fire("on_train_step_start", self.model, batch)

    def _end_batch(self, logs: dict[str, Any]) -> None:
        trainer, training = self._trainer, self._training
        (epoch, index), in_segment = self._epoch_and_index(), self._index_in_segment()
        ends_epoch = index + 1 == self.epoch_length
        trainer.global_step += 1
        training.metrics.append(dict(logs))
        training.times.append(time.time())
        self._audience.end_batch(index, logs, samples_in(self._batch), ends_epoch)
        self._fire("on_train_step_end", self.model, logs, self._batch)
        self._fire("on_train_batch_end", self.model, logs, self._batch, in_segment)
        if ends_epoch:
            self._fire("on_train_epoch_end", self.model, epoch)
        validation_follows = in_segment + 1 == trainer.loop.train_steps
        if self.model.stop_training or self.context.get_stop_requested() or not validation_follows:
            self._audience.end_epoch()
        self._heed_stop_training()
        if trainer.global_step == training.last_step:
            self._rng = _rng.capture(self.model)
            metrics = util.make_metrics(None, training.metrics)
            self._say("Training", metrics["avg_metrics"])
            self._audience.tell_ours(
                "on_train_workload_end", trainer.global_step, metrics["avg_metrics"]
            )
            training.respond(self._answer({**metrics, "batch_times": training.times}))
            self._serve_until_training()

    def _validate(self) -> workload.Response:
        limit = self._trainer.validation_loop.eval_steps or self.context._fit.validation_steps
        metrics = validate(self.model, self._validation, limit, self._trainer, self._audience)
        self._say("Validation", metrics)
        return self._answer({"validation_metrics": metrics})

    def _save(self, path: Path) -> workload.Response:
        self.model.save_weights(path / _state.WEIGHTS_FILE)
        state = {
            "rng": self._rng,
            "data": tuple(self._feed.place),
            "compiled_rate": self._compiled_rate,
            **self._audience.state(),
        }
        (path / _state.STATE_FILE).write_bytes(pickle.dumps(state))
        _load_data.write(
            path,
            self.context,
            type(self.trial),
            trial_type="TFKerasTrial",
            build_config=keras.saving.serialize_keras_object(self.model.get_build_config()),
        )
        self._audience.tell_ours("on_checkpoint_end", str(path))
        return {"framework": f"keras-{keras.__version__}", "format": "saved_weights"}

    def _read_state(self) -> Any:
        if self.load_path is None or not self._trainer._is_resuming:
            return None
        return pickle.loads((self.load_path / _state.STATE_FILE).read_bytes())

    def _restore(self, trainer: Trainer, load_path: Path) -> None:
        self._begin()
        _state.load_weights(self.model, load_path / _state.WEIGHTS_FILE)
        if self._resumed:
            self._rng = self._resumed["rng"]
            self._audience.load_state(self._resumed)
            if self.context._core._link.spec.is_continued:
                _rates.retune(self.model, self._resumed.get("compiled_rate"), self._compiled_rate)
        else:
            _rates.warn_if_replaced(self.model, self._compiled_rate)
        super()._restore(trainer, load_path)

    def _rewind_rng(self) -> None:
        if self._rng is None:
            self._rng = _rng.capture(self.model)
        _rng.restore(self.model, self._rng)

    def _heed_stop_training(self) -> None:
        """Make it a stop request, since `fit` itself must go on until the last workload."""
        if self.model.stop_training:
            self.model.stop_training = False
            self.context.set_stop_requested(True)

    def _answer(self, metrics: workload.Metrics) -> workload.Response:
        self._heed_stop_training()
        return util.wrap_metrics(metrics, self.context.get_stop_requested())

    def _epoch_and_index(self) -> tuple[int, int]:
        return divmod(self._trainer.global_step, self.epoch_length or sys.maxsize)

    def _index_in_segment(self) -> int:
        return self._trainer.global_step - self._trainer.loop.start_step

    def _say(self, what: str, metrics: dict[str, Any]) -> None:
        if self.context._fit.verbose:
            logger.info(
                "%s at step %d: %s", what, self._trainer.global_step, plain(metrics, fallback=repr)
            )

    def _check_trial(self) -> None:
        if not isinstance(self.model, keras.Model) or not self.model.compiled:
            raise InvalidExperimentException("build_model must return a compiled keras.Model.")
        if self.model.steps_per_execution != 1:
            logger.warning("steps_per_execution is ignored: every batch is reported.")
            self.model.steps_per_execution = 1
        if hasattr(self.trial, "session_config"):
            logger.warning("session_config is ignored: Keras 3 has no sessions.")
        for name in self._settings_only_for_pytorch():
            logger.warning("%s has no effect on a TFKerasTrial.", name)


def _as_tensor(value: Any) -> Any:
    return None if value is None else keras.ops.convert_to_tensor(value)
