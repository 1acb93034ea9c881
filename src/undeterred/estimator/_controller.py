"""Carry out workloads from inside `Estimator.train`."""

import contextlib
import copy
import logging
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from undeterred import core, util, workload
from undeterred.errors import InvalidExperimentException
from undeterred.estimator import _checkpoints, _settings
from undeterred.estimator._hooks import RunHook, SetupHook, TrainingHook, ValidationHook
from undeterred.estimator._variables import Variables, ancestors
from undeterred.harness import EnvContext, Trainer, TrialController
from undeterred.harness.context import state_of
from undeterred.harness.found.state import StateFinder
from undeterred.harness.lifecycle import Lifecycle, pytorch_only_settings
from undeterred.harness.tensorflow import deterministic_input, opaque_classes, require_gpu
from undeterred.journal.spec import managed_spec
from undeterred.storage import code_copies
from undeterred.storage.code_copies import CODE_FOLDER

logger = logging.getLogger("undeterred.estimator")

_Kind = workload.Workload.Kind
_OF_GRAPHS = (tf.Variable, tf.compat.v1.Session, tf.estimator.Estimator)


class EstimatorTrialController(TrialController, Lifecycle):
    """Carries out the workloads of an `EstimatorTrial`.

    One `train` call lasts the whole attempt, unless its input is tensors that run out.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trainer: Trainer = self.env.trainer
        self._context_state = state_of(self.context)
        trial = self._trainer.trial
        _settings.refuse_aggregation(self.env.experiment_config.get("optimizations") or {})
        for name in pytorch_only_settings(self.env.experiment_config):
            logger.warning("%s has no effect on an EstimatorTrial.", name)

        self.model = self._estimator = _built(trial.build_estimator, tf.estimator.Estimator)
        self._model_dir = (
            self._context_state.core_context.train.get_tensorboard_path().absolute() / "estimator"
        )
        self._as_built = copy.copy(self._estimator)
        self._take_over()
        self.train_dataloader = _built(trial.build_train_spec, tf.estimator.TrainSpec)
        self.val_dataloader = _built(trial.build_validation_spec, tf.estimator.EvalSpec)
        specs = (self.train_dataloader, self.val_dataloader)
        for spec in specs:
            _settings.warn_of_idle_fields(spec)
        hooks = dict.fromkeys(hook for spec in specs for hook in spec.hooks)
        self._run_hooks = [hook for hook in hooks if isinstance(hook, RunHook)]
        self._exports = dict(trial.build_serving_input_receiver_fns())
        _checkpoints.check_export_names(self._exports)

        self._step: int = self.context.get_initial_batch()
        self._saved = _checkpoints.read_state(self.load_path)
        self._is_warm_start = self.load_path is not None and not self._context_state.is_resuming
        # The step at which the input was last built. A Dataset repeats, and is built at step 0.
        self._input_start: int = 0 if self._is_warm_start else self._saved.get("input_start", 0)
        self._opening_input = contextlib.ExitStack()
        self._has_run_out = False
        self._is_finished = False
        self._batches: list[dict[str, Any]] = []
        self._times: list[float] = []

    @staticmethod
    def pre_execute_hook(env: EnvContext, hvd_config: Any) -> None:
        if (spec := managed_spec()) and spec.gpu_uuids:
            require_gpu()
        TrialController.pre_execute_hook(env, hvd_config)
        tf.random.set_seed(env.trial_seed)

    @classmethod
    @contextlib.contextmanager
    def process_group(cls) -> Iterator[core.DistributedContext]:
        if (ranks := int(os.environ.get("WORLD_SIZE", 1))) > 1:
            raise InvalidExperimentException(
                f"An EstimatorTrial trains on one slot, not {ranks}. "
                "Set resources.slots_per_trial to 1."
            )
        yield core.DistributedContext.alone()

    def run(self) -> None:
        with contextlib.ExitStack() as stack:
            for hook in self._run_hooks:
                stack.callback(hook.on_trial_close)
            self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.callback(_checkpoints.point_at, self._model_dir, None)
            stack.callback(tf.compat.v1.summary.FileWriterCache.clear)
            stack.enter_context(self._opening_input)
            self._load()
            hooks = [SetupHook(self._on_graph, self._set_up), *self.train_dataloader.hooks]
            while not self._is_finished:
                self._estimator.train(self._training_input, hooks=hooks)
                if self._step == self._input_start and not self._is_finished:
                    raise InvalidExperimentException("The TrainSpec's input_fn gave no batches.")
                self._has_run_out, self._input_start = True, self._step

    def on_session(self, session: Any) -> bool:
        self._opening_input.close()
        self._session = session
        return self._has_run_out or self._answer_until_training()

    def on_batch(self, metrics: dict[str, Any]) -> bool:
        self._step += 1
        self._batches.append(metrics)
        self._times.append(time.time())
        if len(self._batches) < self._batches_wanted:
            return True
        report = {**util.make_metrics(None, self._batches), "batch_times": self._times}
        self._batches, self._times = [], []
        self._respond(util.wrap_metrics(report, self.context.get_stop_requested()))
        return self._answer_until_training()

    def on_session_end(self) -> None:
        if not self._is_finished:
            self._set_variables_aside()

    def _answer_until_training(self) -> bool:
        """Return whether there are batches to train."""
        for order, args, respond in self.workloads:
            match order.kind:
                case _Kind.RUN_STEP:
                    self._batches_wanted, self._respond = order.num_batches, respond
                    return True
                case _Kind.COMPUTE_VALIDATION_METRICS:
                    respond(self._validate())
                case _Kind.CHECKPOINT_MODEL:
                    respond(self._save(args[0]))
                case _Kind.TERMINATE:
                    respond(workload.Skipped())
        self._is_finished = True
        return False

    def _validate(self) -> workload.Response:
        spec, watcher = self.val_dataloader, ValidationHook(self.context)
        steps = self._trainer.validation_loop.eval_steps or spec.steps
        self._set_variables_aside()
        hooks = [*spec.hooks, watcher]
        generators = _capture_generators()
        results = self._estimator.evaluate(spec.input_fn, steps, hooks, name=spec.name)
        _restore_generators(generators)
        if not watcher.batches:
            raise InvalidExperimentException("The EvalSpec's input_fn gave no batches.")
        del results[tf.compat.v1.GraphKeys.GLOBAL_STEP]
        # Bytes are summaries, which Estimator has written for TensorBoard.
        metrics = {name: value for name, value in results.items() if not isinstance(value, bytes)}
        return util.wrap_metrics({"validation_metrics": metrics}, self.context.get_stop_requested())

    def _save(self, folder: Path) -> workload.Response:
        prefix = self._hook.save(folder)
        _checkpoints.describe(folder, prefix)
        generators = _capture_generators()
        found = self._finder.capture(copy=False)
        state = {"input_start": self._input_start, "generators": generators, "found": found}
        _checkpoints.write_state(folder, {**self._variables.state(self._session), **state})
        for name, receiver_fn in self._exports.items():
            self._estimator.export_saved_model(
                str(folder / name), receiver_fn, checkpoint_path=prefix
            )
        self._context_state.attempt.link.extract_code(folder / CODE_FOLDER)
        for hook in self._run_hooks:
            code_copies.unshare(folder / CODE_FOLDER)
            hook.on_checkpoint_end(str(folder))
        _restore_generators(generators)
        return {"framework": f"tensorflow-{tf.__version__}", "format": "saved_model"}

    def _load(self) -> None:
        prefix = _checkpoints.variables_in(self.load_path) if self.load_path else None
        _checkpoints.point_at(self._model_dir, prefix)
        for hook in self._run_hooks if self.load_path else ():
            hook.on_checkpoint_load(str(self.load_path))

    def _on_graph(self) -> None:
        if self._is_warm_start and not self._has_run_out:
            assert self.load_path is not None
            if self._variables.load_shared(_checkpoints.variables_in(self.load_path)):
                _checkpoints.point_at(self._model_dir, None)
        if self._dataset is not None:
            self._opening_input.enter_context(deterministic_input(self._dataset))

    def _set_up(self, session: Any) -> None:
        self._variables.initialize(session)
        if self._has_run_out:
            return
        if self._is_warm_start:
            self._variables.reset_settings(session, self._saved)
        elif self._context_state.attempt.spec.is_continued:
            self._variables.retune(session, self._saved)

    def after_fit_start(self) -> None:
        hooks = [*self.train_dataloader.hooks, *self.val_dataloader.hooks]
        callbacks = self._trainer.callbacks
        self._finder = StateFinder(
            {"trial": self._trainer.trial, "hooks": hooks, **callbacks},
            known=[hook for hook in hooks if type(hook).__module__.startswith("tensorflow")],
            declared=callbacks.values(),
            opaque=(*opaque_classes(), *_OF_GRAPHS),
            excluded=self._context_state.excluded,
        )
        if self._context_state.is_resuming:
            self._resume()

    def _resume(self) -> None:
        """The input is read first, as reading it may move state that is then restored."""
        unread = min(self._step, 1) if self._dataset is not None else self._step - self._input_start
        is_fed = any(operation.type == "Placeholder" for operation in ancestors(self._next_batch))
        if self._dataset is None and unread and not self._saved:
            logger.warning("The data starts again, as the checkpoint does not say where it was.")
            self._input_start = self._step
        elif not is_fed:
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for _ in range(unread):
                    self._session.run(self._next_batch)
        self._variables.restore(self._session, self._saved)
        if self._saved:
            is_fork = self._context_state.attempt.spec.is_continued
            self._finder.restore(self._saved["found"], is_fork=is_fork)
            _restore_generators(self._saved["generators"])

    def _set_variables_aside(self) -> None:
        """Files are the only way for an Estimator's next graph to get this one's variables."""
        for earlier in self._scratch.iterdir():
            earlier.unlink()
        _checkpoints.point_at(self._model_dir, self._hook.save(self._scratch))

    def _take_over(self) -> None:
        """Configure the user's Estimator in place: hooks such as early stopping hold it."""
        built, threads = self._as_built, self._context_state.attempt.spec.threads
        config = _settings.managed_config(
            built.config, self._model_dir, self.env.trial_seed, threads
        )
        self._model_dir.mkdir(exist_ok=True)
        tf.estimator.Estimator.__init__(
            self._estimator,
            self._model_fn,
            config=config,
            params=built.params,
            warm_start_from=built._warm_start_settings,  # noqa: SLF001
        )

    def _model_fn(self, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        if mode != tf.estimator.ModeKeys.TRAIN:
            return self._as_built.model_fn(features, labels, mode, config)
        self._reseed_graph(self._step)
        spec = self._as_built.model_fn(features, labels, mode, config)
        batch = tf.nest.flatten((features, labels), expand_composites=True)
        self._next_batch = tf.group([part for part in batch if tf.is_tensor(part)])
        summaries = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SUMMARIES)
        self._variables = Variables([spec.train_op, spec.loss, *summaries])
        self._hook = TrainingHook(self, self.context, spec)
        return spec._replace(training_hooks=(*spec.training_hooks, self._hook))

    def _training_input(self, mode: str) -> Any:
        self._reseed_graph(self._input_start)
        given = self._estimator._call_input_fn(self.train_dataloader.input_fn, mode)  # noqa: SLF001
        self._dataset = given if isinstance(given, tf.data.Dataset) else None
        if self._dataset is None:
            return given
        # Even with nothing to skip, since an operation's seed depends on how many precede it.
        # The last batch to drop is left for `_resume`, whose read makes the skipping happen.
        return given.repeat().skip(max(self._step - 1, 0))

    def _reseed_graph(self, step: int) -> None:
        """Random operations whose state is not restored would repeat their first draws."""
        tf.compat.v1.set_random_seed(self._estimator.config.tf_random_seed + step)


def _capture_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _restore_generators(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


def _built(build: Any, kind: type) -> Any:
    result = build()
    if not isinstance(result, kind):
        raise InvalidExperimentException(
            f"{build.__name__} must return a tf.estimator.{kind.__name__.removesuffix('V2')}, "
            f"not {type(result).__name__}."
        )
    return result
