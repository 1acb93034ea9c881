"""The base classes of trials, and of the controllers that carry out their workloads."""

from __future__ import annotations

import abc
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from undeterred import errors, workload
from undeterred.harness.context import TrialContext


@dataclass(frozen=True)
class EnvContext:
    """What a controller knows of its trial. `trainer` exists once the trial does."""

    hparams: Mapping[str, Any]
    experiment_config: Mapping[str, Any]
    trial_seed: int
    managed_training: bool
    trainer: Any = None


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
