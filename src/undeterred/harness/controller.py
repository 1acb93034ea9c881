"""The base classes of trials, and of the controllers that carry out their workloads."""

from __future__ import annotations

import abc
import contextlib
import os
import pickle
import random
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from undeterred import core, errors, workload
from undeterred.harness.context import TrialContext
from undeterred.harness.hooks import AROUND_BATCHES, INSIDE_STEPS
from undeterred.harness.position import Position

if TYPE_CHECKING:
    from undeterred.harness.trainer import Trainer

_CALLBACKS_FILE = "callbacks.pkl"
# The `optimizations` that only a PyTorch trial carries out, with the values that ask for nothing.
_ONLY_FOR_PYTORCH = {
    "aggregation_frequency": 1,
    "precision": "fp32",
    "mixed_precision": "O0",
    "compile": False,
}


@dataclass(frozen=True)
class EnvContext:
    """What a controller knows of its trial. `trainer` exists once the trial does."""

    hparams: Mapping[str, Any]
    experiment_config: Mapping[str, Any]
    trial_seed: int
    managed_training: bool
    trainer: Trainer | None = None


def hvd_config() -> Any:
    """Controllers are handed Horovod's settings, and Horovod is never in use."""
    return types.SimpleNamespace(use=False)


class Trial:
    """A class that an entrypoint can name. It says which controller runs it."""

    trial_controller_class: ClassVar[type[TrialController]]
    trial_context_class: ClassVar[type[TrialContext]] = TrialContext

    def __init__(self, context: Any) -> None:
        self.context = context

    def build_callbacks(self) -> Mapping[str, Any] | Sequence[Any]:
        """Callbacks in the order they run. A checkpoint keeps their state by key, or by class."""
        return {}


class TrialController(abc.ABC):
    """Iterates `self.workloads` and answers each exactly once; see `undeterred.workload`."""

    # Set in `__init__` where they apply. Callbacks are handed the first three.
    model: Any = None
    train_dataloader: Any = None
    val_dataloader: Any = None
    epoch_length: int | None = None
    # Batch i is in epoch (i - epoch_offset) // epoch_length. A controller whose epoch begins with
    # another length sets both, ends the workload after that batch, and answers with "batches".
    epoch_offset: int = 0

    _unfired_hooks: ClassVar[frozenset[str]] = AROUND_BATCHES | INSIDE_STEPS

    def __init__(
        self,
        context: Any,
        env: EnvContext,
        workloads: workload.Stream,
        load_path: Path | None,
        rendezvous_info: Any,
        hvd_config: Any,
    ) -> None:
        self.context = context
        self.env = env
        self.workloads = workloads
        self.load_path = load_path
        self.rendezvous_info = rendezvous_info
        self.hvd_config = hvd_config

    @property
    def is_chief(self) -> bool:
        return bool(self.context.distributed.rank == 0)

    @staticmethod
    def pre_execute_hook(env: EnvContext, hvd_config: Any) -> None:
        """Prepare the process, before the trial is built."""
        random.seed(env.trial_seed)
        np.random.seed(env.trial_seed)

    @classmethod
    def from_trial(cls, trial_inst: Any, *args: Any, **kwargs: Any) -> TrialController:
        controller = cls(*args, **kwargs)
        vars(controller).setdefault("trial", trial_inst)
        return controller

    @abc.abstractmethod
    def run(self) -> None: ...

    @classmethod
    @contextlib.contextmanager
    def _process_group(cls) -> Iterator[core.DistributedContext]:
        """Join the trial's other ranks, for as long as the trial runs."""
        is_launched = "WORLD_SIZE" in os.environ
        ranks = core.DistributedContext
        yield ranks.from_torch_distributed() if is_launched else ranks.alone()

    def _settings_only_for_pytorch(self) -> list[str]:
        """Those that the config gives, for any other framework to warn of."""
        given = self.env.experiment_config.get("optimizations") or {}
        return [
            f"optimizations.{name}"
            for name, neutral in _ONLY_FOR_PYTORCH.items()
            if given.get(name, neutral) != neutral
        ]

    def _after_fit_start(self) -> None:  # noqa: B027 (optional)
        """Called once the hooks that every attempt begins with have run."""

    def _validating(self) -> contextlib.AbstractContextManager[None]:
        """Held around a validation and its hooks."""
        return contextlib.nullcontext()

    @classmethod
    def _read_position(cls, load_path: Path) -> Position | None:
        return Position.read(load_path)

    def _restore(self, trainer: Trainer, load_path: Path) -> None:
        """Called before the first workload, with whatever the controller does not load itself."""
        if (load_path / _CALLBACKS_FILE).exists():
            state = pickle.loads((load_path / _CALLBACKS_FILE).read_bytes())
            trainer.hooks.fire("preprocess_checkpoint", state)
            trainer.hooks.load_from(state)

    def _save_callbacks(self, trainer: Trainer, path: Path) -> None:
        if trainer.hooks:
            state: dict[str, Any] = {}
            trainer.hooks.save_into(state)
            (path / _CALLBACKS_FILE).write_bytes(pickle.dumps(state))


class CallbackTrialController(TrialController):
    """A controller that is written as one method for each kind of workload."""

    @abc.abstractmethod
    def train_for_step(self, step_id: int, num_batches: int) -> workload.Response:
        """Answer with `util.wrap_metrics(util.make_metrics(...), stop_requested)`."""

    @abc.abstractmethod
    def compute_validation_metrics(self, step_id: int) -> workload.Response:
        """Answer with `util.wrap_metrics({"validation_metrics": ...}, stop_requested)`."""

    @abc.abstractmethod
    def save(self, path: Path) -> workload.Response | None:
        """Write the trial's state into a folder, which exists."""

    @abc.abstractmethod
    def load(self, path: Path) -> None:
        """Called before the first workload when there is a checkpoint to start from."""

    def terminate(self) -> None:
        """Release what the controller holds."""

    def run(self) -> None:
        for order, args, respond in self.workloads:
            try:
                response = self._carry_out(order, args)
            except errors.SkipWorkloadException:
                response = workload.Skipped()
            respond(response)

    def _carry_out(self, order: workload.Workload, args: workload.Args) -> workload.Response:
        match order.kind:
            case workload.Workload.Kind.RUN_STEP:
                return self.train_for_step(order.step_id, order.num_batches)
            case workload.Workload.Kind.COMPUTE_VALIDATION_METRICS:
                return self.compute_validation_metrics(order.step_id)
            case workload.Workload.Kind.CHECKPOINT_MODEL:
                return self.save(args[0]) or {}
            case workload.Workload.Kind.TERMINATE:
                self.terminate()
                return workload.Skipped()

    def _restore(self, trainer: Trainer, load_path: Path) -> None:
        self.load(load_path)
        super()._restore(trainer, load_path)
