"""Put a trial, its callbacks, its controller and a sequencer together, and run them."""

import contextlib
import copy
import dataclasses
import logging
import types
from pathlib import Path
from typing import Any

from undeterred import core
from undeterred.errors import (
    CheckpointNotFound,
    InternalException,
    InvalidExperimentException,
    WorkerFinishedGracefully,
)
from undeterred.harness import pinning
from undeterred.harness.context import state_of
from undeterred.harness.controller import EnvContext, TrialController
from undeterred.harness.folders import attempt_folders
from undeterred.harness.lifecycle import Lifecycle
from undeterred.harness.plan import Plan, ValidationLoop
from undeterred.harness.position import Position
from undeterred.harness.registration import Callbacks, Stock, gather, hooks_of, warn_of_unfired
from undeterred.harness.sequencer import Sequencer
from undeterred.harness.trainer import Trainer
from undeterred.journal.spec import AttemptSpec
from undeterred.runtime.attempt import Attempt

logger = logging.getLogger("undeterred.harness")


def run_trial(
    trainer: Trainer,
    plan: Plan,
    latest_checkpoint: str | None,
    callbacks: Callbacks = (),
    stock: Stock = dict,
) -> None:
    """Train a trial by a plan, with `callbacks` added to its own and its config's."""
    trial, context, state = trainer.trial, trainer.context, state_of(trainer.context)
    attempt, spec = state.attempt, state.attempt.spec
    controller_class = trial.trial_controller_class
    lifecycle = _lifecycle_class(controller_class)
    plan = plan.for_one_batch() if spec.test_mode else plan
    load_path = attempt.link.checkpoint_folder(latest_checkpoint) if latest_checkpoint else None
    position, state.is_resuming = _starting_position(attempt, lifecycle, load_path)
    state.load_path, trainer.checkpoint_uuid = load_path, load_path.name if load_path else None
    trainer.global_step = state.initial_batch = position.batches_trained
    trainer.validation_loop = ValidationLoop(plan.validation_batches)
    attempt.recorder.clock = lambda: trainer.global_step

    trainer.callbacks = gather(
        trial.build_callbacks(),
        callbacks,
        spec.config,
        lambda: {**stock(), **lifecycle.stock_callbacks()},
    )
    trainer.hooks = hooks = hooks_of(trainer)
    with contextlib.ExitStack() as stack:
        folders = attempt_folders(trainer.model_dir, spec.number, context.distributed)
        trainer.artifact_dir, trainer.summary_dir = stack.enter_context(folders)
        hooks.finalize_with(stack)
        for name in ("pre_setup", "setup", "post_setup"):
            hooks.fire(name)
        if context.distributed.rank == 0:
            warn_of_unfired(hooks, lifecycle.unfired_hooks, controller_class.__name__)
        sequencer = Sequencer(trainer, plan, position, load_path)
        env = _environment(spec, trainer)
        trainer.controller = controller_class.from_trial(
            trial, context, env, sequencer.workloads, load_path, context.distributed, _no_horovod()
        )
        pinning.end()  # If the controller has not checked its splits.
        if spec.build_seed is not None:
            controller_class.pre_execute_hook(env, _no_horovod())
        _drive(trainer.controller, sequencer)


def run_trial_class(trial_class: Any, spec: AttemptSpec, stock: Stock) -> None:
    """Run one rank of an attempt whose entrypoint names a class."""
    controller_class = getattr(trial_class, "trial_controller_class", None)
    if controller_class is None:
        raise InvalidExperimentException(
            f"The entrypoint {spec.config['entrypoint']} is not a trial class, such as a "
            "subclass of PyTorchTrial."
        )
    plan = Plan.from_config(spec.config, spec.hparams, spec.milestones)
    with (
        _lifecycle_class(controller_class).process_group() as ranks,
        core.Context(spec, ranks) as core_context,
    ):
        building = dataclasses.replace(_environment(spec, None), trial_seed=building_seed(spec))
        controller_class.pre_execute_hook(building, _no_horovod())
        hparams = copy.deepcopy(spec.hparams)
        context = trial_class.trial_context_class(core_context, hparams, spec.config_as_written)
        run_trial(Trainer(trial_class(context), context), plan, spec.latest_checkpoint, stock=stock)


def building_seed(spec: AttemptSpec) -> int:
    """Return the seed of the global generators while the trial is built."""
    return spec.seed if spec.build_seed is None else spec.build_seed


def _lifecycle_class(controller_class: type) -> type[Lifecycle]:
    return controller_class if issubclass(controller_class, Lifecycle) else Lifecycle


def _starting_position(
    attempt: Attempt, lifecycle: type[Lifecycle], load_path: Path | None
) -> tuple[Position, bool]:
    """Return where training starts, and whether that is a resume of the trial's own checkpoint."""
    spec, is_chief = attempt.spec, attempt.ranks.rank == 0
    fresh = Position(trial_id=spec.trial_id if spec.managed else 0)
    if load_path is None:
        return fresh, False
    saved = lifecycle.read_position(load_path)
    if saved is None or _owner(attempt, load_path, saved) != fresh.trial_id or spec.is_warm_start:
        if is_chief:
            logger.info("Starting from the state in checkpoint %s, at step 0.", load_path.name)
        return fresh, False
    saved.trial_id = fresh.trial_id
    # A trial killed between its last checkpoint and its exit has still asked to stop.
    saved.stop_requested &= spec.managed and not spec.is_continued
    if is_chief:
        logger.info(
            "Resuming at step %d, from checkpoint %s.", saved.batches_trained, load_path.name
        )
    return saved, True


def _owner(attempt: Attempt, load_path: Path, saved: Position) -> int:
    """Return the id of a checkpoint's trial. The id inside it may be from another store."""
    if attempt.spec.managed:
        with contextlib.suppress(CheckpointNotFound):
            return attempt.link.checkpoint(load_path.name).trial_id
    return saved.trial_id


def _no_horovod() -> Any:
    """Return the Horovod settings that controllers are handed. Horovod is never in use."""
    return types.SimpleNamespace(use=False)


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
