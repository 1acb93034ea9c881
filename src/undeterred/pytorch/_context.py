"""The context that a `PyTorchTrial` builds itself with, and trains through."""

import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from undeterred import check, core
from undeterred.errors import InvalidExperimentException
from undeterred.harness import TrialContext
from undeterred.harness.context import ContextState, state_of
from undeterred.pytorch import _callback, _forward
from undeterred.pytorch._batches import to_device
from undeterred.pytorch._parallel import (
    ParallelModel,
    Phase,
    StrayGradients,
    device_of,
    refuse_sharded,
    unwrapped,
)
from undeterred.pytorch._reducers import WrappedReducers
from undeterred.pytorch._schedulers import LRScheduler
from undeterred.pytorch._updates import Updates
from undeterred.system.extras import require

logger = logging.getLogger("undeterred.pytorch")

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Any = TypeVar("_Any")


class TorchContextState(ContextState):
    """What a `PyTorchTrialContext` shares with the loop that trains its trial."""

    def __init__(self, core_context: core.Context | None, hparams: Any, config: Any) -> None:
        super().__init__(core_context, hparams, config)
        settings = ((config or {}).get("optimizations") or {}) if self.is_running else {}
        self.optimizations = settings
        self.phase = Phase(settings.get("aggregation_frequency", 1))
        self.updates = Updates(self.phase, settings.get("average_aggregated_gradients", True))
        self.reducers = WrappedReducers(
            core_context.distributed if core_context else core.DistributedContext.alone()
        )
        self.epoch_length, self.epoch_offset = sys.maxsize, 0
        self.half_dtype: torch.dtype | None = None
        self.warned_types: set[type] = set()
        self.user_arranges_data = False
        self.auto_to_device = True
        self.asked_initial_batch = False
        self.is_trainer = False
        self.writer: Any = None

    def use_precision(self, precision: str, device: torch.device) -> None:
        self.half_dtype = _forward.DTYPES[precision]
        if precision == "fp16" and not self.updates.scales_automatically:
            if self.updates.scaler is not None:
                raise InvalidExperimentException("Automatic fp16 cannot follow wrap_scaler.")
            self.updates.scaler = torch.amp.GradScaler(device.type)
            self.updates.scales_automatically = True

    def adapt_callback(self, callback: object) -> object:
        if isinstance(callback, _callback.PyTorchCallback):
            return _callback.adapt(callback)
        return callback


class PyTorchExperimentalContext:
    """The switches that a trial finds under `context.experimental`."""

    def __init__(self, parent: "PyTorchTrialContext") -> None:
        self._parent = parent
        self._state = torch_state_of(parent)

    def use_amp(self) -> None:
        """Run forward passes in fp16, and scale the loss to suit. Call it before `wrap_model`."""
        _require_no_model_yet(self._parent, "use_amp")
        self._state.use_precision("fp16", self._parent.device)

    def disable_dataset_reproducibility_checks(self) -> None:
        """Shard plain torch loaders yourself, and if you call `get_initial_batch`, skip too."""
        self._state.user_arranges_data = True

    def disable_auto_to_device(self) -> None:
        """Leave batches on the CPU, for the trial to move with `context.to_device`."""
        self._state.auto_to_device = False


class PyTorchTrialContext(TrialContext):
    """The context that a `PyTorchTrial` wraps its models with, and trains through.

    A trial is handed one, and a script gets one from `pytorch.init`.

    Attributes:
        device: This rank's device.
        models: The wrapped models, in order. `optimizers` and `lr_schedulers` are alike.
        experimental: Switches for mixed precision and for arranging data yourself.
    """

    _state_class = TorchContextState
    _state: TorchContextState

    def __init__(
        self,
        core_context: core.Context | None,
        hparams: Mapping[str, Any] | None,
        exp_conf: Mapping[str, Any] | None,
        aggregation_frequency: int | None = None,
    ) -> None:
        super().__init__(core_context, hparams, exp_conf)
        state, settings = self._state, self._state.optimizations
        self.device = device_of(self.distributed) if state.is_running else torch.device("cpu")
        self.models: list[torch.nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lr_schedulers: list[LRScheduler] = []
        self.profiler: torch.profiler.profile | None = None
        self.experimental = PyTorchExperimentalContext(self)

        self._phase, self._updates = state.phase, state.updates  # Every batch needs these.
        if aggregation_frequency:
            self._phase.aggregation_frequency = aggregation_frequency
        if self.distributed.size > 1:
            self._updates.stray_gradients = StrayGradients(
                self.models, self.optimizers, self._phase
            )
        apex_level = settings.get("mixed_precision", "O0")
        precision = settings.get("precision", "fp32") if apex_level == "O0" else "fp16"
        if precision != "fp32":
            state.use_precision(precision, self.device)

    def wrap_model(self, model: _Model) -> _Model:
        """Move a `model` to the device and checkpoint it. Use the model that is returned."""
        if self._state.is_running:
            refuse_sharded([model])
            model = model.to(self.device)
            if self._state.half_dtype is not None:
                _forward.autocast(model, self.device, self._state.half_dtype)
            if self._state.optimizations.get("compile"):
                _forward.compile_in_place(model)
            if self.distributed.size > 1 and any(p.requires_grad for p in model.parameters()):
                model = cast(_Model, ParallelModel(model, self._phase))
        self.models.append(model)
        return model

    def wrap_optimizer(
        self,
        optimizer: _Any,
        backward_passes_per_step: int = 1,
        fp16_compression: bool | None = None,
        average_aggregated_gradients: bool | None = None,
    ) -> _Any:
        """Checkpoint an `optimizer`, and return it.

        `average_aggregated_gradients` overrides the config's for this optimizer.
        `backward_passes_per_step` and `fp16_compression` tune Horovod, and are ignored.
        """
        if backward_passes_per_step != 1 or fp16_compression:
            logger.warning(
                "backward_passes_per_step and fp16_compression are ignored: they tune Horovod."
            )
        if average_aggregated_gradients is not None:
            self._updates.averaging[id(optimizer)] = average_aggregated_gradients
        self.optimizers.append(cast(torch.optim.Optimizer, optimizer))
        return optimizer

    def wrap_lr_scheduler(
        self, lr_scheduler: _Any, step_mode: LRScheduler.StepMode, frequency: int = 1
    ) -> _Any:
        """Checkpoint an `lr_scheduler`, and step it every `frequency` units of `step_mode`."""
        optimizer = getattr(lr_scheduler, "optimizer", None)
        if optimizer is not None and not any(optimizer is known for known in self.optimizers):
            raise InvalidExperimentException("Wrap a scheduler's optimizer before the scheduler.")
        is_plateau = isinstance(lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if is_plateau and step_mode is not LRScheduler.StepMode.MANUAL_STEP:
            raise InvalidExperimentException(
                "ReduceLROnPlateau needs a metric, so wrap it with MANUAL_STEP and step it from a "
                "callback's on_validation_end."
            )
        self.lr_schedulers.append(LRScheduler(lr_scheduler, step_mode, frequency))
        return lr_scheduler

    def wrap_scaler(self, scaler: _Any) -> _Any:
        """Checkpoint a `scaler` that the trial drives itself. Call it before `wrap_model`."""
        _require_no_model_yet(self, "wrap_scaler")
        if self._updates.scaler is not None:
            raise InvalidExperimentException(
                "There is a scaler already: wrap_scaler, use_amp and fp16 precision exclude one "
                "another."
            )
        self._updates.scaler = scaler
        return scaler

    def wrap_reducer(
        self,
        reducer: Any,
        name: str | None = None,
        for_training: bool = True,
        for_validation: bool = True,
    ) -> Any:
        """Report a metric that is not a mean over batches, and return the reducer to feed.

        Args:
            reducer: A `MetricReducer`, or a function of all the values that are given to `update`.
            name: The metric's name. With none, the reducer must return a dict of metrics.
            for_training: Whether training reports include it.
            for_validation: Whether validations include it.
        """
        return self._state.reducers.add(reducer, name, for_training, for_validation)

    def reset_reducers(self) -> None:
        """Reset every wrapped reducer, as the loop does before each workload."""
        self._state.reducers.reset()

    def reduce_metrics(self, for_training: bool) -> dict[str, Any]:
        """Return the wrapped reducers' results, `for_training` or else for validation."""
        return self._state.reducers.reduce(for_training)

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None = None,
        retain_graph: bool = False,
        create_graph: bool = False,
    ) -> None:
        """Call `loss.backward`, with the `loss` scaled first under fp16.

        `gradient`, `retain_graph` and `create_graph` are passed on.
        """
        self._updates.backward(loss, gradient, retain_graph, create_graph)

    def step_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        clip_grads: Callable[[list[torch.nn.Parameter]], Any] | None = None,
        auto_zero_grads: bool = True,
        scaler: Any = None,
    ) -> None:
        """Average, unscale, clip, step and zero, unless gradients are still accumulating.

        Args:
            optimizer: A wrapped optimizer.
            clip_grads: Called with the optimizer's parameters just before the step.
            auto_zero_grads: Whether to zero the gradients after it.
            scaler: A `GradScaler` of the trial's own to step through.
        """
        self._updates.step(optimizer, clip_grads, auto_zero_grads, scaler)

    def to_device(self, data: Any) -> Any:
        """Move `data` to this rank's device. Containers keep their types."""
        return to_device(data, self.device, self._state.warned_types)

    def autocast_forward_pass(self, to_wrap: _Model) -> _Model:
        """Run the forward pass of the module `to_wrap` in half precision."""
        if self._state.is_running:
            dtype = self._state.half_dtype or torch.float16
            _forward.autocast(unwrapped(to_wrap), self.device, dtype)
        return to_wrap

    def configure_apex_amp(
        self, models: Any, optimizers: Any, enabled: bool = True, opt_level: str = "O1", **rest: Any
    ) -> tuple[Any, Any]:
        """Return `models` and `optimizers`, with PyTorch's fp16 AMP in place of Apex's.

        It does nothing unless `enabled`, or with an `opt_level` of `"O0"`. The `rest` is ignored.
        """
        if enabled and opt_level != "O0":
            ignored = ", ".join(["opt_level", *rest])
            logger.warning("configure_apex_amp uses PyTorch's fp16 AMP, and ignores %s.", ignored)
            self._state.use_precision("fp16", self.device)
            for model in models if isinstance(models, list | tuple) else [models]:
                self.autocast_forward_pass(model)
        return models, optimizers

    def get_model(self) -> torch.nn.Module:
        """Return the wrapped model, of which there must be exactly one."""
        check.len_eq(self.models, 1, "get_model needs exactly one wrapped model")
        return self.models[0]

    def get_optimizer(self) -> torch.optim.Optimizer:
        """Return the wrapped optimizer, of which there must be exactly one."""
        check.len_eq(self.optimizers, 1, "get_optimizer needs exactly one wrapped optimizer")
        return self.optimizers[0]

    def get_lr_scheduler(self) -> LRScheduler | None:
        """Return the wrapped scheduler, of which there must be at most one."""
        check.lt_eq(len(self.lr_schedulers), 1, "get_lr_scheduler needs at most one scheduler")
        return self.lr_schedulers[0] if self.lr_schedulers else None

    def get_initial_batch(self) -> int:
        self._state.asked_initial_batch = True
        return super().get_initial_batch()

    def current_train_batch(self) -> int:
        """Return the current batch's index, which counts from 0 through all epochs."""
        if self._phase.batch_idx is None:
            raise RuntimeError("Training has not started yet.")
        return self._phase.batch_idx

    def current_train_epoch(self) -> int:
        """Return the current epoch's index, which counts from 0."""
        return (self.current_train_batch() - self._state.epoch_offset) // self._state.epoch_length

    def is_epoch_start(self) -> bool:
        """Return whether the current batch is the first of its epoch."""
        return (
            self.current_train_batch() - self._state.epoch_offset
        ) % self._state.epoch_length == 0

    def is_epoch_end(self) -> bool:
        """Return whether the current batch is the last of its epoch."""
        return (
            self.current_train_batch() + 1 - self._state.epoch_offset
        ) % self._state.epoch_length == 0

    def get_tensorboard_path(self) -> Path:
        """Return the trial's folder for TensorBoard files."""
        return self._core.train.get_tensorboard_path()

    def get_tensorboard_writer(self) -> Any:
        """Return a `SummaryWriter` on that folder, which is closed when the trial ends."""
        if self._state.writer is None:
            require_tensorboard()
            from torch.utils.tensorboard import SummaryWriter

            self._state.writer = SummaryWriter(str(self.get_tensorboard_path()))
        return self._state.writer

    def get_enable_tensorboard_logging(self) -> bool:
        """Return whether reports are copied to TensorBoard."""
        return self._state.is_running and self._state.attempt.tensorboard.copies_reports

    def set_enable_tensorboard_logging(self, enable_tensorboard_logging: bool) -> None:
        """Copy reports to TensorBoard, where it is installed, if `enable_tensorboard_logging`."""
        if self._state.is_running:
            self._state.attempt.tensorboard.copies_reports = enable_tensorboard_logging

    def set_profiler(self, *args: Any, **kwargs: Any) -> None:
        """Profile training, a batch a step. `args` and `kwargs` go to `torch.profiler.profile`."""
        handler = torch.profiler.tensorboard_trace_handler(str(self.get_tensorboard_path()))
        self.profiler = torch.profiler.profile(*args, **{"on_trace_ready": handler, **kwargs})


def torch_state_of(context: PyTorchTrialContext) -> TorchContextState:
    """Return the loop's side of a context."""
    return cast(TorchContextState, state_of(context))


def _require_no_model_yet(context: PyTorchTrialContext, method: str) -> None:
    if context.models:
        raise InvalidExperimentException(f"Call {method} before wrap_model.")


def require_tensorboard() -> None:
    require("tensorboard", "A TensorBoard writer")
