"""Carry out workloads for a `TFKerasTrial`, from inside one call of `fit`."""

import contextlib
import dataclasses
import functools
import inspect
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
from undeterred.harness import EnvContext, Trainer, TrialController, load_data
from undeterred.harness.context import state_of
from undeterred.harness.found.state import Snapshot
from undeterred.harness.lifecycle import Lifecycle, pytorch_only_settings
from undeterred.harness.overrides import INSIDE_STEPS
from undeterred.harness.splits import check_splits
from undeterred.harness.tensorflow import python_inputs
from undeterred.journal.spec import managed_spec
from undeterred.keras import _backend, _optimizers, _rng, _state, callbacks
from undeterred.keras._callback_runner import KerasCallbackRunner, named
from undeterred.keras._context import TFKerasTrialContext, fit_options
from undeterred.keras._feed import Place, TrainingFeed, packed, samples_in
from undeterred.keras._found import KerasStateFinder
from undeterred.keras._handover import Handover
from undeterred.keras._sources import source_of
from undeterred.keras._state import Start
from undeterred.keras._tracing import TracedStep
from undeterred.keras._validation import Validator
from undeterred.storage import code_copies
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.keras")

_Kind = workload.Workload.Kind


@dataclasses.dataclass
class _Training:
    """A training workload that is under way."""

    last_step: int
    respond: workload.ResponseFunc
    is_cut_short: bool = False
    metrics: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    times: list[float] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Epoch:
    """The epoch of the next batch. `rates` are the learning rate before and after its hooks."""

    index: int = 0
    batches_done: int = 0
    length: int | None = None
    rates: tuple[float | None, float | None] = (None, None)


class TFKerasTrialController(TrialController, Lifecycle):
    """Carries out the workloads of a `TFKerasTrial`.

    `fit` runs one endless epoch. As each step ends, a hook serves the workloads that are due, calls
    the callbacks, and only then loads the next batch.

    Training goes on from the random state that its last batch left, whatever happened since.
    """

    context: TFKerasTrialContext
    _training: _Training
    _finder: KerasStateFinder
    unfired_hooks = INSIDE_STEPS

    def __init__(self, trial: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.trial = trial
        self._trainer: Trainer = self.env.trainer
        self._fire = self._trainer.hooks.fire
        self.model = trial.build_model()
        self._check_trial()
        with python_inputs() as self._training_inputs:
            self.train_dataloader = trial.build_training_data_loader()
        with python_inputs() as self._validation_inputs:
            self.val_dataloader = trial.build_validation_data_loader()
        check_splits(self._trainer, self.train_dataloader, self.val_dataloader)
        self._runner = KerasCallbackRunner(trial.keras_callbacks())
        self._source = source_of(self.train_dataloader, self.context, is_training=True)
        self._val_source = source_of(self.val_dataloader, self.context, is_training=False)
        self.epoch_length = self._source.measure()
        self._build_model()
        self._model_state = _state.ModelState(self.model)
        self._compiled_rate = _optimizers.rate_of(self.model.optimizer)
        self._feed = TrainingFeed(self._source, fit_options(self.context).class_weight)
        self._handover = Handover(self._source.signature)
        self._step = TracedStep(self.model, "train")
        self._validator = Validator(self.model, self._val_source, self._trainer, self._runner)
        self._epoch = _Epoch()
        self._saved: dict[str, Any] = {}
        self._found: dict[str, Any] = {}
        self._set_up: Snapshot | None = None
        self._rng: dict[str, Any] | None = None
        self._first_batch = contextlib.ExitStack()
        self._flags: list[tuple[str, Any]] = []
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
        if (spec := managed_spec()) and spec.gpu_uuids:
            _backend.require_gpu()
        keras.utils.set_random_seed(env.trial_seed)

    @classmethod
    def from_trial(cls, trial_inst: Any, *args: Any, **kwargs: Any) -> "TFKerasTrialController":
        return cls(trial_inst, *args, **kwargs)

    def run(self) -> None:
        with (
            contextlib.closing(self._feed),
            contextlib.closing(self._handover),
            contextlib.suppress(WorkerFinishedGracefully),
        ):
            self._serve_until_training()
            self._first_batch.enter_context(self._finder.first_training_batch())
            self._begin_batch()
            self._handover.run(self._fit)

    def _fit(self, data: Any) -> None:
        rng = _rng.capture(self.model)  # As `fit` opens its data, it draws a seed.
        self._heed_stop_training()
        hooks = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda n, logs: None if n else _rng.restore(self.model, rng),
            on_train_batch_end=lambda index, logs: self._between_steps(logs),
        )
        self.model.fit(data, callbacks=[hooks], shuffle=False, verbose=0)

    def _between_steps(self, logs: dict[str, Any]) -> None:
        self._end_batch(logs)
        self._first_batch.close()
        if self._trainer.global_step == self._training.last_step:
            self._end_training_workload()
            self._serve_until_training()
        self._begin_batch()

    def _begin(self) -> None:
        """Called once the plan is measured, and before a resume's state is loaded."""
        if self._has_begun:
            return
        self._has_begun = True
        for listener in self._runner.listeners:
            if isinstance(listener, callbacks.TensorBoard):
                listener.log_dir = str(
                    state_of(self.context).core_context.train.get_tensorboard_path()
                )
        steps = self.epoch_length
        epochs = -((self.epoch_offset - self._trainer.loop.max_steps) // steps) if steps else 1
        self._runner.call("set_model", self.model)
        self._runner.call("set_params", {"verbose": 0, "epochs": epochs, "steps": steps})
        self._runner.call("on_train_begin", {})

    def _serve_until_training(self) -> None:
        for order, args, respond in self.workloads:
            if self._rng is None:
                self._start()
            assert self._rng is not None
            _rng.restore(self.model, self._rng)
            match order.kind:
                case _Kind.RUN_STEP:
                    step = self._trainer.global_step
                    self._training = _Training(step + order.num_batches, respond)
                    self._runner.call_ours("on_train_workload_begin", step, order.num_batches, {})
                    _rng.restore(self.model, self._rng)
                    if keras.backend.backend() == "torch":
                        self.model.train()  # `evaluate` leaves its modules in their other mode.
                    return
                case _Kind.COMPUTE_VALIDATION_METRICS:
                    respond(self._validate())
                case _Kind.CHECKPOINT_MODEL:
                    respond(self._save(args[0]))
                case _Kind.TERMINATE:
                    self._runner.end_training()
                    respond(workload.Skipped())
                    raise WorkerFinishedGracefully

    def _begin_batch(self) -> None:
        self._runner.end_epoch()
        if not self._epoch.batches_done:
            self._begin_epoch()
        self._runner.call("on_train_batch_begin", self._epoch.batches_done, {})
        self._batch = batch = self._feed.take()
        self._fire("on_train_batch_start", self.model, batch, self._index_in_segment())
        self._fire("on_train_step_start", self.model, batch)
        self._step.prepare()
        self.model.reset_metrics()  # Keras's logs are running means, and we want each batch's own.
        self._handover.put(batch)

    def _begin_epoch(self) -> None:
        epoch, before = self._epoch, _optimizers.rate_of(self.model.optimizer)
        self._runner.begin_epoch(epoch.index)
        epoch.rates = before, _optimizers.rate_of(self.model.optimizer)
        self._fire("on_train_epoch_start", self.model, epoch.index)
        self._step.refresh()
        self._feed.begin_pass()
        epoch.length = self._feed.place.length or self.epoch_length
        if epoch.length and epoch.length != self.epoch_length:  # The sequencer must plan again.
            step = self._trainer.global_step
            self.epoch_length, self.epoch_offset = epoch.length, step - epoch.index * epoch.length
            self._training.last_step, self._training.is_cut_short = step + 1, True

    def _end_batch(self, logs: dict[str, Any]) -> None:
        trainer, training, epoch = self._trainer, self._training, self._epoch
        index, in_segment = epoch.batches_done, self._index_in_segment()
        epoch.batches_done += 1
        if ends_epoch := epoch.batches_done == epoch.length:
            self._epoch = _Epoch(epoch.index + 1)
        trainer.global_step += 1
        training.metrics.append(dict(logs))
        training.times.append(time.time())
        self._runner.end_batch(index, logs, samples_in(self._batch), ends_epoch)
        self._fire("on_train_step_end", self.model, logs, self._batch)
        self._fire("on_train_batch_end", self.model, logs, self._batch, in_segment)
        self._feed.end_batch()
        if ends_epoch:
            self._fire("on_train_epoch_end", self.model, epoch.index)
        may_validate = training.is_cut_short or in_segment + 1 == trainer.loop.train_steps
        if self.model.stop_training or self.context.get_stop_requested() or not may_validate:
            self._runner.end_epoch()
        self._heed_stop_training()

    def _end_training_workload(self) -> None:
        training = self._training
        self._rng = _rng.capture(self.model)
        metrics = util.make_metrics(None, training.metrics)
        self._say("Training", metrics["avg_metrics"])
        self._runner.call_ours(
            "on_train_workload_end", self._trainer.global_step, metrics["avg_metrics"]
        )
        answer = self._answer({**metrics, "batch_times": training.times})
        assert isinstance(answer, dict)
        training.respond({**answer, "batches": len(training.metrics)})

    def _validate(self) -> workload.Response:
        limit = (
            self._trainer.validation_loop.eval_steps or fit_options(self.context).validation_steps
        )
        metrics = self._validator.validate(limit)
        self._say("Validation", metrics)
        return self._answer({"validation_metrics": metrics})

    def _save(self, path: Path) -> workload.Response:
        self.model.save_weights(path / _state.WEIGHTS_FILE)
        state = {
            "rng": self._rng,
            "data": dataclasses.astuple(self._feed.place),
            "next_epoch": dataclasses.asdict(self._epoch),
            "validations": self._validator.count,
            "model": self._model_state.capture(),
            "steps": (self._step.state(), self._validator.step.state()),
            "compiled_rate": self._compiled_rate,
            "hparams": _state.digest_of(self.env.hparams),
            "rate": _optimizers.rate_of(self.model.optimizer),
            **self._runner.state(),
        }
        (path / _state.STATE_FILE).write_bytes(pickle.dumps(state))
        latest = self._finder.capture(copy=False)
        flags = self._flags or self._finder.raised_flags()
        found = {"latest": latest, "pass": self._feed.mark, "set_up": self._set_up, "flags": flags}
        (path / _state.FOUND_STATE_FILE).write_bytes(pickle.dumps(found))
        load_data.write(
            path,
            self.context,
            type(self.trial),
            trial_type="TFKerasTrial",
            build_config=keras.saving.serialize_keras_object(self.model.get_build_config()),
        )
        if any(isinstance(one, callbacks.Callback) for one in self._runner.listeners):
            code_copies.unshare(path / code_copies.CODE_FOLDER)
        self._runner.call_ours("on_checkpoint_end", str(path))
        return {"framework": f"keras-{keras.__version__}", "format": "saved_weights"}

    def restore(self, trainer: Trainer, load_path: Path) -> None:
        """What `on_train_begin` derives from a warm start's weights is kept for all resumes."""
        self._saved = _state.read_pickle(load_path / _state.STATE_FILE)
        if not state_of(self.context).is_resuming:
            self._load_model(Start.WARM)
            finder, self._saved = self._find_state(is_quiet=True), {}
            self._begin()
            self._set_up = finder.capture()
        else:
            if self._resume_kind is Start.FORK:
                _state.check_fork(self._saved, self.env.hparams)
            self._found = _state.read_pickle(load_path / _state.FOUND_STATE_FILE)
            self._set_up = self._found.get("set_up")
            before = self._set_up and self._find_state(is_quiet=True)
            self._begin()
            if before and self._set_up:
                before.restore(self._set_up, is_fork=self._resume_kind is Start.FORK)
            self._load_model(self._resume_kind)
        super().restore(trainer, load_path)

    def _start(self) -> None:
        """Called at the first workload, when every hook that sets things up has run."""
        self._begin()
        self._finder = self._source.finder = self._val_source.finder = self._find_state()
        if self._saved:
            with state_of(self.context).attempt.recorder.muted():
                self._resume(self._saved)
        self._rng = self._saved.get("rng") or _rng.capture(self.model)
        self._saved, self._found = {}, {}

    def _resume(self, saved: dict[str, Any]) -> None:
        """Go to the place in the data, and let the hooks that began this epoch set it up again.

        Both change state, which is therefore restored after them.
        """
        latest, mark = self._found.get("latest"), self._found.get("pass")
        is_fork = self._resume_kind is Start.FORK

        def restore() -> None:
            if latest is not None:
                self._finder.restore(latest, is_fork=is_fork)

        def rewind() -> None:
            if mark is not None and latest is not None:
                self._finder.rewind(mark, latest, is_fork=is_fork)
            elif not self._source.is_stream:
                restore()

        if flags := self._found.get("flags"):
            self._flags = flags
            self._repeat_first_batch()
        place = Place(*saved["data"])
        if latest is None:
            self._feed.replay_passes(place.number)
        self._feed.resume(place, mark, rewind)
        self._validator.resume(saved.get("validations", 0))
        counted = divmod(self._trainer.global_step, self.epoch_length or sys.maxsize)
        self._epoch = _Epoch(**saved.get("next_epoch", {}))
        if "next_epoch" not in saved:
            self._epoch = _Epoch(*counted, self.epoch_length)
        restore()
        self._runner.load_state(saved)
        if self._runner.is_in_epoch:
            self._announce_epoch_again(saved)
            restore()
            self._runner.load_state(saved)
        steps = (self._step, self._validator.step)
        for step, state in zip(steps, saved.get("steps", ()), strict=False):
            step.load_state(state)

    def _repeat_first_batch(self) -> None:
        """The first batch raised a flag, which may stand for set-up that this process needs too."""
        logger.info("The first batch runs once more, to redo its set-up, and is then undone.")
        batch, handover = packed(self._source.example()), Handover(self._source.signature)
        self._runner.call("on_epoch_begin", 0, {})
        self._fire("on_train_epoch_start", self.model, 0)
        self._runner.call("on_train_batch_begin", 0, {})
        self._fire("on_train_batch_start", self.model, batch, 0)
        handover.put(batch)
        call = functools.partial(self._runner.call, "on_train_batch_end")
        hooks = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: call(n, logs))
        options = {"steps_per_epoch": 1, "shuffle": False, "verbose": 0}
        handover.run(functools.partial(self.model.fit, callbacks=[hooks], **options))
        self.model.stop_training = False
        self._load_model(self._resume_kind)

    def _announce_epoch_again(self, saved: dict[str, Any]) -> None:
        """The hooks may change the model, so it is loaded again. A fork's own schedule stands."""
        before, after = (rate or 0 for rate in self._epoch.rates)
        loaded = _optimizers.rate_of(self.model.optimizer) or 0
        may_differ = self._resume_kind is Start.FORK and all(
            (before, after, loaded, saved.get("rate"))
        )
        if may_differ:
            self.model.optimizer.learning_rate = before * loaded / saved["rate"]
        self._runner.announce_epoch()
        scheduled = _optimizers.rate_of(self.model.optimizer)
        self._load_model(self._resume_kind)
        if may_differ and scheduled and before != after:
            self.model.optimizer.learning_rate = scheduled * saved["rate"] / after

    def _load_model(self, start: Start) -> None:
        assert self.load_path is not None
        saved = self._saved.get("model") or {"compiled_rate": self._saved.get("compiled_rate")}
        read = functools.partial(
            _state.read_weights, self.model, self.load_path / _state.WEIGHTS_FILE
        )
        self._model_state.load(read, saved, start)

    @property
    def _resume_kind(self) -> Start:
        return Start.FORK if state_of(self.context).attempt.spec.is_continued else Start.RESUME

    def _find_state(self, is_quiet: bool = False) -> KerasStateFinder:
        hooks = self._trainer.callbacks
        roots = {
            "validation data": self.val_dataloader,
            "validation pipeline": self._validation_inputs,
            "trial": self.trial,
            **named(self._runner.listeners),
            **hooks,
        }
        data = {"training data": self.train_dataloader, "training pipeline": self._training_inputs}
        return KerasStateFinder(
            self.model,
            roots,
            data=data,
            known=filter(inspect.isgenerator, [self.train_dataloader]),  # It is read again.
            declared=hooks.values(),
            excluded=state_of(self.context).excluded,
            is_quiet=is_quiet,
        )

    def _build_model(self) -> None:
        """Or there would be no weights to load, or to save at step 0."""
        model = self.model
        if self.epoch_length == 0:
            raise InvalidExperimentException("The training data holds no batches.")
        if not all(layer.built for layer in model._flatten_layers()):  # noqa: SLF001
            if (batch := self._source.example()) is None:
                raise InvalidExperimentException("The training data holds no batches.")
            with contextlib.suppress(NotImplementedError):  # A GAN may have only a `train_step`.
                model(keras.tree.map_structure(_as_tensor, packed(batch)[0]))
        if keras.backend.backend() == "torch":
            if model.optimizer is not None and not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            if not model.jit_compile:
                # `fit` would call the model once more, and so move any counter that it keeps.
                vars(model)["_symbolic_build"] = lambda *args, **kwargs: None

    def _heed_stop_training(self) -> None:
        """Make it a stop request, since `fit` itself must go on until the last workload."""
        if self.model.stop_training:
            self.model.stop_training = False
            self.context.set_stop_requested(True)

    def _answer(self, metrics: workload.Metrics) -> workload.Response:
        self._heed_stop_training()
        return util.wrap_metrics(metrics, self.context.get_stop_requested())

    def _index_in_segment(self) -> int:
        return self._trainer.global_step - self._trainer.loop.start_step

    def _say(self, what: str, metrics: dict[str, Any]) -> None:
        if fit_options(self.context).verbose:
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
        for name in pytorch_only_settings(self.env.experiment_config):
            logger.warning("%s has no effect on a TFKerasTrial.", name)


def _as_tensor(value: Any) -> Any:
    return None if value is None else keras.ops.convert_to_tensor(value)
