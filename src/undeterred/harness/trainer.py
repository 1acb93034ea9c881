"""Put a trial, its callbacks, its controller and a sequencer together, and run them."""

import contextlib
import copy
import dataclasses
import logging
from pathlib import Path
from typing import Any

from undeterred import core
from undeterred.catalog.results.folders import MODEL_DIR
from undeterred.errors import (
    CheckpointNotFound,
    InternalException,
    InvalidExperimentException,
    WorkerFinishedGracefully,
)
from undeterred.harness import pinning
from undeterred.harness.context import TrialContext
from undeterred.harness.controller import EnvContext, TrialController, hvd_config
from undeterred.harness.folders import Executor, attempt_folders
from undeterred.harness.hooks import Hooks
from undeterred.harness.loops import TrainingLoop, ValidationLoop
from undeterred.harness.plan import Plan
from undeterred.harness.position import Position
from undeterred.harness.registration import Callbacks, gather
from undeterred.harness.sequencer import Sequencer
from undeterred.journal.spec import AttemptSpec

logger = logging.getLogger("undeterred.harness")


class Trainer:
    """The object that every hook is handed.

    `global_step` is the number of batches completed, `loop` the current segment, and
    `checkpoint_uuid` the checkpoint that this attempt started from. `model_dir` is the trial's
    folder for files, `artifact_dir` and `summary_dir` are this attempt's folders in it, and
    `executor` is the segment or validation that began last. A set-up hook may assign others to
    `artifact_dir` and `summary_dir`.
    """

    controller: TrialController
    hooks: Hooks
    loop: TrainingLoop
    validation_loop: ValidationLoop
    artifact_dir: Path
    summary_dir: Path
    executor: Executor

    def __init__(
        self, trial: Any, context: TrialContext, *, callbacks: Callbacks | None = None
    ) -> None:
        self.trial = trial
        self.context = context
        self.run = context.run
        self.global_step = 0
        self.checkpoint_uuid: str | None = None
        self.callbacks: dict[str, Any] = {}
        self._given_callbacks = () if callbacks is None else callbacks
        self._is_resuming = False
        self._load_path: Path | None = None

    @property
    def model_dir(self) -> Path:
        return self.context._core._link.trial_folder() / MODEL_DIR

    @property
    def schedule(self) -> TrainingLoop:
        """Another name for `loop`."""
        return self.loop

    def _carry_out(self, plan: Plan, latest_checkpoint: str | None) -> None:
        controller_class = self.trial.trial_controller_class
        link = self.context._core._link
        plan = plan.for_one_batch() if link.spec.test_mode else plan
        load_path = link.checkpoint_folder(latest_checkpoint) if latest_checkpoint else None
        self._load_path = load_path
        position = self._starting_position(controller_class, load_path)
        self.checkpoint_uuid = load_path.name if load_path else None
        self.global_step = self.context._initial_batch = position.batches_trained
        self.validation_loop = ValidationLoop(plan.validation_batches)
        self.run._clock = lambda: self.global_step

        self.callbacks = gather(
            self.trial.build_callbacks(), self._given_callbacks, link.spec.config
        )
        adapted = {n: self.context._as_callback(n, c) for n, c in self.callbacks.items()}
        self.hooks = Hooks(self, adapted)
        with contextlib.ExitStack() as stack:
            folders = attempt_folders(self.model_dir, link.spec.number, self.context.distributed)
            self.artifact_dir, self.summary_dir = stack.enter_context(folders)
            self.hooks.finalize_with(stack)
            for name in ("pre_setup", "setup", "post_setup"):
                self.hooks.fire(name)
            if self.context.distributed.rank == 0:
                self.hooks.warn_of_idle(controller_class._unfired_hooks, controller_class.__name__)
            sequencer = Sequencer(self, plan, position, load_path)
            self.controller = controller_class.from_trial(
                self.trial,
                self.context,
                _environment(link.spec, self),
                sequencer.workloads,
                load_path,
                self.context.distributed,
                hvd_config(),
            )
            pinning.end()  # If the controller has not checked its splits.
            if link.spec.build_seed is not None:
                controller_class.pre_execute_hook(_environment(link.spec, self), hvd_config())
            _drive(self.controller, sequencer)

    def _starting_position(
        self, controller_class: type[TrialController], load_path: Path | None
    ) -> Position:
        spec = self.context._core._link.spec
        fresh = Position(trial_id=spec.trial_id if spec.managed else 0)
        if load_path is None:
            return fresh
        saved = controller_class._read_position(load_path)
        is_own = saved is not None and self._owner(load_path, saved) == fresh.trial_id
        self._is_resuming = is_own and not spec.is_warm_start
        if saved is None or not self._is_resuming:
            self._tell("Starting from the state in checkpoint %s, at step 0.", load_path.name)
            return fresh
        saved.trial_id = fresh.trial_id
        # A trial killed between its last checkpoint and its exit has still asked to stop.
        saved.stop_requested &= spec.managed and not spec.is_continued
        self._tell(
            "Resuming at step %d, from checkpoint %s.", saved.batches_trained, load_path.name
        )
        return saved

    def _owner(self, load_path: Path, saved: Position) -> int:
        """The id inside a checkpoint is from the store that wrote it, so the catalog's counts."""
        link = self.context._core._link
        if link.spec.managed:
            with contextlib.suppress(CheckpointNotFound):
                return link.checkpoint(load_path.name).trial_id
        return saved.trial_id

    def _tell(self, message: str, *values: Any) -> None:
        if self.context.distributed.rank == 0:
            logger.info(message, *values)


def run_trial_class(trial_class: Any, spec: AttemptSpec) -> None:
    """Carry out one rank of an attempt whose entrypoint names a class."""
    controller_class = getattr(trial_class, "trial_controller_class", None)
    if controller_class is None:
        raise InvalidExperimentException(
            f"The entrypoint {spec.config['entrypoint']} is not a trial class, such as a "
            "subclass of PyTorchTrial."
        )
    plan = Plan.from_config(spec.config, spec.hparams, spec.milestones)
    with controller_class._process_group() as ranks, core.Context(spec, ranks) as core_context:
        building = dataclasses.replace(_environment(spec, None), trial_seed=building_seed(spec))
        controller_class.pre_execute_hook(building, hvd_config())
        hparams = copy.deepcopy(spec.hparams)
        context = trial_class.trial_context_class(core_context, hparams, spec.config_as_written)
        Trainer(trial_class(context), context)._carry_out(plan, spec.latest_checkpoint)


def building_seed(spec: AttemptSpec) -> int:
    """The seed of the global generators while the trial is built."""
    return spec.seed if spec.build_seed is None else spec.build_seed


def _environment(spec: AttemptSpec, trainer: Trainer | None) -> EnvContext:
    return EnvContext(spec.hparams, spec.config, spec.seed, spec.managed, trainer)


def _drive(controller: TrialController, sequencer: Sequencer) -> None:
    try:
        with contextlib.suppress(WorkerFinishedGracefully):
            controller.run()
        if not sequencer.is_terminating:
            raise InternalException("The controller returned before its last workload.")
    except NotImplementedError as error:
        # Older controllers with nothing to release say so by not implementing TERMINATE.
        if not sequencer.is_terminating:
            sequencer.abort(error)
            raise
    except BaseException as error:
        sequencer.abort(error)
        raise
