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
    """What a controller knows of its trial. `trainer` is None until the trial is built."""

    hparams: Mapping[str, Any]
    experiment_config: Mapping[str, Any]
    trial_seed: int
    managed_training: bool
    trainer: Any = None


class Trial:
    """The base of every class that an entrypoint can name. It is built with its `context`.

    Attributes:
        trial_controller_class: The controller that runs the trial.
        trial_context_class: The class of its context.
    """

    trial_controller_class: ClassVar[type[TrialController]]
    trial_context_class: ClassVar[type[TrialContext]] = TrialContext

    def __init__(self, context: Any) -> None:
        self.context = context

    def build_callbacks(self) -> Mapping[str, Any] | Sequence[Any]:
        """Return callbacks in the order they run. Checkpoints keep their state by key or class."""
        return {}


class TrialController(abc.ABC):
    """Connects a framework: it iterates `self.workloads` and answers each exactly once.

    Args:
        context: The trial's context.
        env: The trial's settings and seed.
        workloads: The stream of `(workload, args, respond)`; see `undeterred.workload`.
        load_path: The folder of the checkpoint to start from, if any.
        rendezvous_info: The trial's `DistributedContext`.
        hvd_config: Horovod's settings, in which `use` is always false.
    """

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
        """Whether this process is rank 0."""
        return bool(self.context.distributed.rank == 0)

    @staticmethod
    def pre_execute_hook(env: EnvContext, hvd_config: Any) -> None:
        """Prepare the process from `env`, before the trial is built. `hvd_config` is unused."""
        random.seed(env.trial_seed)
        np.random.seed(env.trial_seed)

    @classmethod
    def from_trial(cls, trial_inst: Any, *args: Any, **kwargs: Any) -> TrialController:
        """Build the controller of `trial_inst`. `args` and `kwargs` go to the constructor."""
        controller = cls(*args, **kwargs)
        vars(controller).setdefault("trial", trial_inst)
        return controller

    @abc.abstractmethod
    def run(self) -> None:
        """Answer workloads until the one that says to terminate."""


class CallbackTrialController(TrialController):
    """A controller that is written as one method for each kind of workload."""

    @abc.abstractmethod
    def train_for_step(self, step_id: int, num_batches: int) -> workload.Response:
        """Train `num_batches` batches, as the training workload numbered `step_id`.

        Answer with `util.wrap_metrics(util.make_metrics(...), stop_requested)`.
        """

    @abc.abstractmethod
    def compute_validation_metrics(self, step_id: int) -> workload.Response:
        """Validate after the training workload numbered `step_id`.

        Answer with `util.wrap_metrics({"validation_metrics": ...}, stop_requested)`.
        """

    @abc.abstractmethod
    def save(self, path: Path) -> workload.Response | None:
        """Write the trial's state into the folder `path`, which exists."""

    @abc.abstractmethod
    def load(self, path: Path) -> None:
        """Read the checkpoint in `path`. Called before the first workload, if there is one."""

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
