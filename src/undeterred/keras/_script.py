"""For scripts that call `fit` themselves, as an experiment's trials or on their own."""

import functools
import sys
from pathlib import Path
from typing import Any, cast

import keras
import msgspec

from undeterred import core
from undeterred.errors import InvalidConfigurationException, InvalidExperimentException
from undeterred.harness.fits import FitBridge
from undeterred.journal.records import TRAINING, VALIDATION
from undeterred.keras import _state, callbacks
from undeterred.keras._script_fit import STATE_FILE, ScriptFit, variables_of_fit
from undeterred.keras._state import Start
from undeterred.runtime.attempt import attempt_of
from undeterred.storage.code_copies import CODE_FOLDER

_MODEL_NAME = "model_checkpoint"


class DeterminedCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Reports metrics, stores checkpoints, and ends `fit` after an epoch when asked to stop.

    Args:
        core_context: What `core.init` returns.
        checkpoint: The UUID of a checkpoint to start from. A restarted trial always goes on from
            its own latest.
        continue_id: Training goes on where the checkpoint left off if it was saved with this id,
            and is otherwise a warm start.
        train_metrics_report_period: `"epoch"`, or the batches between two training reports.
        checkpoint_epochs: The epochs between two checkpoints. 0 saves only when `fit` ends.
    """

    _fit: ScriptFit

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
        self._bridge = cast("_KerasBridge", _KerasBridge.of(core_context))
        if (ranks := core_context.distributed.size) > 1:
            raise InvalidConfigurationException(
                f"DeterminedCallback runs in one process, but this trial has {ranks} ranks."
            )
        self._core = core_context
        self._checkpoint = checkpoint
        self._continue_id = continue_id
        self._report_batches = period if isinstance(period, int) else None
        self._checkpoint_epochs = checkpoint_epochs
        self._upcoming: ScriptFit | None = None
        self._after_end: tuple[Path, dict[str, Any]] | None = None

    def save_model(
        self, model: keras.Model, path: str, distributed: core.DistributedContext
    ) -> None:
        """Save the `model`. Override it, with `load_model`, to use another format.

        `path` is the start of a file name, and `distributed` the context's ranks.
        """
        model.save_weights(path + _state.WEIGHTS_ENDING)

    def load_model(
        self, model: keras.Model, path: str, distributed: core.DistributedContext
    ) -> None:
        """Load what `save_model` wrote, given the same `model`, `path` and `distributed`."""
        if not model.built:
            raise InvalidExperimentException(
                "The model has no weights to load a checkpoint into. Begin it with keras.Input, "
                "or call it once before fit."
            )
        _state.read_weights(model, Path(path + _state.WEIGHTS_ENDING))

    def set_model(self, model: keras.Model) -> None:
        """Take the `model`, and go last among the callbacks, to save all that an epoch did."""
        super().set_model(model)
        caller = sys._getframe(1)  # noqa: SLF001
        while caller.f_back and caller.f_locals.get("self") is self:  # Past a subclass's method.
            caller = caller.f_back
        if isinstance(group := caller.f_locals.get("self"), keras.callbacks.CallbackList):
            group.callbacks = [*(each for each in group.callbacks if each is not self), self]
        if variables_of_fit():  # Other callbacks may copy a warm start's weights as they begin.
            self._prepare()

    def on_train_begin(self, logs: Any = None) -> None:
        fit, bridge, epochs = self._upcoming or self._prepare(), self._bridge, self.params["epochs"]
        self._fit, self._upcoming, self._after_end = fit, None, None
        identity = fit.begin(epochs)
        resume = bridge.upcoming(identity)
        bridge.begin_fit(identity, resume, 0)
        if resume is None:
            return
        saved = _state.read_pickle(resume.folder / STATE_FILE)
        if resume.is_continued:
            _state.check_fork(saved, bridge.spec.hparams)
        may_go_on = resume.is_continued and not resume.is_followed
        has_stopped = saved.get("has_stopped") and not may_go_on
        if has_ended := resume.is_followed or has_stopped or saved["epoch"] + 1 >= epochs:
            fit.end_as_before()
        else:
            fit.pass_over(saved.get("epochs_trained", saved["epoch"] + 1))
        self._resume(resume.folder, saved)
        if has_ended and saved.get("is_after_end"):
            self._after_end = resume.folder, saved
        # The attribute by which Keras's own BackupAndRestore moves the first epoch.
        self.model._initial_epoch = max(epochs, fit.epochs) if has_ended else fit.epochs  # noqa: SLF001

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._fit.epochs, self._fit.steps_before_epoch = epoch + 1, self._fit.steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, `batch` leaps, and its last leap may pass the epoch's end.
        fit, done = self._fit, min(batch + 1, self.params.get("steps") or batch + 1)
        before, fit.steps = self._bridge.trial_step(fit.steps), fit.steps_before_epoch + done
        now = self._bridge.trial_step(fit.steps)
        if (period := self._report_batches) and now // period > before // period:
            self._report(TRAINING, logs)

    def on_test_end(self, logs: Any = None) -> None:
        self._report(VALIDATION, logs)
        if self._bridge.spec.is_judged:
            self._bridge.require_searched_metrics()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        fit = self._fit
        fit.end_epoch(logs or {})
        if self._report_batches is None:
            own = {name: value for name, value in fit.logs.items() if not name.startswith("val_")}
            self._report(TRAINING, own)
        self._bridge.report_progress(fit.epochs / self.params["epochs"])
        # With training done, finishing is no slower than pausing.
        goes_on = fit.epochs < self.params["epochs"] and not fit.has_stopped
        is_preempted = goes_on and self._core.preempt.should_preempt(auto_ack=False)
        is_due = self._checkpoint_epochs and fit.epochs % self._checkpoint_epochs == 0
        if is_due or is_preempted:
            self._save(is_after_end=False)
        if is_preempted:
            self._core.preempt.acknowledge_preemption_signal()
            self.model.stop_training = self._bridge.is_preempted = True

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None  # noqa: SLF001
        if self._after_end:  # What ends a fit, such as averaging weights, has now been done twice.
            self._resume(*self._after_end)
        if self._fit.steps > self._fit.saved_steps:
            self._save(is_after_end=True)
        self._bridge.end_fit(self._fit.steps, has_ended=not self._bridge.is_preempted)

    def _prepare(self) -> ScriptFit:
        """Note the model as it was built, and give it a warm start's weights."""
        bridge = self._bridge
        if bridge.has_trained and (bridge.is_preempted or self._core.preempt.should_preempt()):
            raise SystemExit(0)  # This fit would build on one that was cut short, or never pause.
        fit = self._upcoming = ScriptFit(self.model)
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None and checkpoint != bridge.own_checkpoint:
            with self._core.checkpoint.restore_path(checkpoint) as folder:
                saved = _state.read_pickle(folder / STATE_FILE)
            goes_on = bool(saved) and saved["continue_id"] == self._continue_id
            bridge.start_from(checkpoint, goes_on=goes_on)
        layers = (layer for layer in self.model._flatten_layers() if layer._trainable_variables)  # noqa: SLF001
        # By a layer, as a later stage may wrap the same ones in a new model.
        if source := bridge.warm_start_for(next(layers, self.model), fit.build):
            saved = _state.read_pickle(source / STATE_FILE)
            fit.load_model(functools.partial(self._read_model, source), saved, Start.WARM)
        return fit

    def _resume(self, folder: Path, saved: dict[str, Any]) -> None:
        start = Start.FORK if self._bridge.spec.is_continued else Start.RESUME
        self._fit.load_model(functools.partial(self._read_model, folder), saved, start)
        self._fit.restore(folder, saved, start)
        self.model.make_train_function()  # The model may have been compiled again.

    def _read_model(self, folder: Path) -> None:
        self.load_model(self.model, str(folder / _MODEL_NAME), self._core.distributed)

    def _report(self, group: str, logs: Any) -> None:
        steps, epochs = (self._fit.steps, self._fit.epochs) if hasattr(self, "_fit") else (0, 0)
        self._bridge.report(
            group, steps, epochs, {"batches": self._bridge.trial_step(steps), **logs}
        )

    def _save(self, *, is_after_end: bool) -> None:
        facts = {
            "continue_id": self._continue_id,
            "hparams": _state.digest_of(self._bridge.spec.hparams),
        }

        def store(metadata: dict[str, Any]) -> str:
            metadata = {**metadata, "framework": f"keras-{keras.__version__}"}
            with self._core.checkpoint.store_path(metadata, _by_script=False) as (folder, uuid):
                self.save_model(self.model, str(folder / _MODEL_NAME), self._core.distributed)
                self._fit.save(folder, is_after_end=is_after_end, **facts)
                attempt_of(self._core).link.extract_code(folder / CODE_FOLDER)
            return uuid

        self._bridge.save(self._fit.steps, store, is_exact=True)


class _KerasBridge(FitBridge):
    """A `FitBridge` that also takes the checkpoint which a script names."""

    @property
    def own_checkpoint(self) -> str | None:
        return None if self.spec.is_warm_start else self.spec.latest_checkpoint

    @property
    def has_trained(self) -> bool:
        return bool(self._history.fits) and not self.is_catching_up

    def start_from(self, uuid: str, *, goes_on: bool) -> None:
        """Start from a checkpoint, unless the trial has one of its own to go on from."""
        if goes_on and not (self.spec.managed and self.own_checkpoint):
            changes = {"latest_checkpoint": uuid, "is_warm_start": False, "is_continued": True}
            self.spec = msgspec.structs.replace(self.spec, **changes)
            self.read_history()
        elif uuid != self._history.source:
            self._history.source, self._history.first_build = uuid, None
            self._fitted.clear()

    def read_history(self) -> None:
        """Outside an experiment, and for a warm start, the script says where to start."""
        uuid, is_named = self.own_checkpoint, self.spec is not self.attempt.spec
        if uuid and (is_named or (self.spec.managed and self._is_ours(uuid))):
            super().read_history()
        else:
            self.spec = msgspec.structs.replace(self.spec, latest_checkpoint=None)

    def _is_ours(self, uuid: str) -> bool:
        return (self.attempt.link.checkpoint_folder(uuid) / STATE_FILE).exists()


class TensorBoard(callbacks.TensorBoard):
    """Keras's `TensorBoard`, writing into the folder of the trial of `core_context`.

    `args` and `kwargs` are passed on.
    """

    def __init__(self, core_context: core.Context, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.log_dir = str(core_context.train.get_tensorboard_path())
