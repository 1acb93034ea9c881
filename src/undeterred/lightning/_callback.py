"""Carry a Lightning trainer's events to its trial, and its trial's requests back."""

import contextlib
import dataclasses
import functools
import json
import logging
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred import core
from undeterred.core._bridge import Bridge
from undeterred.core._retuning import Tuning
from undeterred.errors import CheckpointNotFound
from undeterred.lightning import _contexts, _loop
from undeterred.lightning._framework import BaseCallback, TrialStopped
from undeterred.lightning._logger import Logger, group_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

logger = logging.getLogger("undeterred.lightning")

_STATE_FILE = "lightning.ckpt"
_DRAWS_FILE = "random_state.pkl"
_SETTINGS_FILE = "optimizer_settings.json"


class DetCallback(BaseCallback):
    """Runs a `Trainer` as a trial: it reports, checkpoints, stops when asked to, and resumes.

    With no `core_context` it opens one when the trainer starts, which lasts until the process
    exits. A trial that is paused or stopped saves, and then exits from within `fit`.
    """

    _bridge: Bridge
    _gaps: _loop.Gaps
    _tuning: Tuning

    def __init__(self, core_context: core.Context | None = None) -> None:
        self.core_context = core_context
        if core_context is not None:
            self._bridge = Bridge(core_context)
        self._until_teardown = contextlib.ExitStack()
        self._draws: _loop.Draws | None = None
        self._has_trained = False
        self._has_unsaved_validation = False
        self._total_steps = 0.0

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if hasattr(trainer.strategy.launcher, "_start_method"):
            raise ValueError(
                "DetCallback cannot run in spawned or forked ranks. Use strategy='ddp'."
            )
        if self.core_context is None:
            self.core_context = _contexts.for_trainer(trainer)
            self._bridge = Bridge(self.core_context)
        self._bridge.require_ranks(trainer.world_size)
        report = functools.partial(self._report, trainer)
        reporting = _loop.wrapped(trainer._logger_connector, "log_metrics", report)
        self._until_teardown.enter_context(reporting)
        if stage != "fit":
            return
        limits = {"batches": trainer.max_steps, "epochs": trainer.max_epochs or -1}
        lengths = {unit: limit for unit, limit in limits.items() if limit != -1}
        self._bridge.require_length(lengths, "max_steps or max_epochs")
        self._draws = None
        if not self._bridge.spec.is_warm_start and (folder := self._checkpoint_to_load()):
            self._until_teardown.enter_context(_loop.resuming_from(trainer, folder / _STATE_FILE))
            by_rank = pickle.loads((folder / _DRAWS_FILE).read_bytes())
            self._draws = _loop.Draws(**by_rank[trainer.global_rank % len(by_rank)])

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._bridge.spec.is_warm_start and (folder := self._checkpoint_to_load()):
            state = trainer.strategy.load_checkpoint(folder / _STATE_FILE, weights_only=False)
            trainer.strategy.load_model_state_dict(state, strict=pl_module.strict_loading)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._tuning = Tuning(trainer.optimizers, schedulers, [s.state_dict() for s in schedulers])
        if self._bridge.spec.is_continued and (folder := self._checkpoint_to_load()):
            self._retune(trainer, folder / _SETTINGS_FILE)
        self._gaps = _loop.Gaps(trainer, functools.partial(self._after_step, trainer), self._draws)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._has_trained = True
        self._total_steps = trainer.estimated_stepping_batches
        self._until_teardown.enter_context(self._gaps.watching())

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._has_unsaved_validation = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._save(trainer)
        self._bridge.require_searched_metrics()
        self._bridge.report_progress(1)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._until_teardown.close()

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self._until_teardown.close()

    def _checkpoint_to_load(self) -> Path | None:
        uuid = self._bridge.spec.latest_checkpoint
        if uuid is None or self._has_trained:
            return None
        folder = self._bridge.core._link.checkpoint_folder(uuid)
        if not (folder / _STATE_FILE).exists():
            raise CheckpointNotFound(f"Checkpoint {uuid} has no {_STATE_FILE}.")
        return folder

    def _retune(self, trainer: "Trainer", settings: Path) -> None:
        """Lightning has read the checkpoint by now, and is about to load the optimizers from it."""
        state = trainer._checkpoint_connector._loaded_checkpoint
        then = json.loads(settings.read_text()) if settings.exists() else None
        optimizers = state.get("optimizer_states", [])
        if not (changed := ", ".join(self._tuning.changes(optimizers, then))):
            return
        is_loaded_here = trainer.strategy.lightning_restore_optimizer  # Not by DeepSpeed or FSDP.
        if then and is_loaded_here and self._tuning.has_same_groups(optimizers, then):
            retuned = self._tuning.retuned(optimizers, state["lr_schedulers"], then)
            state["optimizer_states"], state["lr_schedulers"] = retuned
            if self._bridge.is_chief:
                logger.info("The trial's new %s replaces the checkpoint's.", changed)
        elif self._bridge.is_chief:
            logger.warning("The checkpoint's %s replaces what the trial was built with.", changed)

    def _report(
        self,
        trainer: "Trainer",
        send_to_loggers: Callable[..., None],
        metrics: Mapping[str, Any],
        step: int | None = None,
    ) -> None:
        """Take what Lightning sends to loggers, in place of any that writes to the same trial.

        Only the values of single evaluation batches come with a step. A tuner's trial runs take
        the callbacks away.
        """
        loggers = trainer.loggers
        if metrics and step is None and self in trainer.callbacks:  # type: ignore[attr-defined]
            epochs = _loop.epochs_completed(trainer)
            self._bridge.report(group_of(trainer), trainer.global_step, epochs, metrics)
            trial_id = self._bridge.core.run.id
            trainer.loggers = [
                each
                for each in loggers
                if not (isinstance(each, Logger) and each.run.id == trial_id)
            ]
        try:
            send_to_loggers(metrics, step)
        finally:
            trainer.loggers = loggers

    def _after_step(self, trainer: "Trainer") -> None:
        self._bridge.report_progress(trainer.global_step / self._total_steps)
        stops = self._bridge.should_stop()
        ends_unvalidated_epoch = _loop.is_between_epochs(trainer) and not trainer.enable_validation
        if stops or self._has_unsaved_validation or ends_unvalidated_epoch:
            self._save(trainer)
        if stops:
            # `trainer.should_stop` would validate and end the epoch, and yields to `min_epochs`.
            raise TrialStopped(0)

    def _save(self, trainer: "Trainer") -> None:
        context = self._bridge.core
        by_rank = context.distributed.gather(dataclasses.asdict(self._gaps.draws()))
        metadata = self._bridge.checkpoint_metadata(trainer.global_step)
        with context.checkpoint.store_path(metadata, shard=True) as (folder, _):
            trainer.save_checkpoint(folder / _STATE_FILE, weights_only=False)
            if by_rank is not None:
                (folder / _DRAWS_FILE).write_bytes(pickle.dumps(by_rank))
                (folder / _SETTINGS_FILE).write_text(json.dumps(self._tuning.settings))
        self._has_unsaved_validation = False
