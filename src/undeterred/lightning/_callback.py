"""Carry a Lightning trainer's events to its trial, and its trial's requests back."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from undeterred import core
from undeterred.harness.bridge import wrapped
from undeterred.harness.fits import FitBridge
from undeterred.journal.spec import AttemptSpec, managed_spec
from undeterred.lightning import _loop
from undeterred.lightning._fit import Fit
from undeterred.lightning._framework import BaseCallback
from undeterred.lightning._logger import Logger, group_of
from undeterred.runtime.attempt import attempt_of
from undeterred.tracking.run import recorder_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

# By attempt. A managed script's callbacks share one, as it holds the ranks' connections.
_managed: dict[str, core.Context] = {}


class DetCallback(BaseCallback):
    """Runs a `Trainer` as a trial: it reports, checkpoints, stops when asked to, and resumes.

    With no `core_context` it opens one when the trainer starts, which lasts until the process
    exits. A trial that is paused or stopped saves, and then exits from within `fit`.
    """

    _bridge: FitBridge

    def __init__(self, core_context: core.Context | None = None) -> None:
        self.core_context = core_context
        if core_context is not None:
            self._bridge = FitBridge.of(core_context)
        self._until_teardown = contextlib.ExitStack()
        self._fit: Fit | None = None

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Join the `trainer` and its `pl_module` to the trial, as a `stage` begins."""
        if hasattr(trainer.strategy.launcher, "_start_method"):
            raise ValueError(
                "DetCallback cannot run in spawned or forked ranks. Use strategy='ddp'."
            )
        if self.core_context is None:
            self.core_context = _open_context(trainer)
            self._bridge = FitBridge.of(self.core_context)
        self._bridge.require_ranks(trainer.world_size)
        report = functools.partial(self._report, trainer)
        reporting = wrapped(trainer._logger_connector, "log_metrics", report)  # noqa: SLF001
        self._until_teardown.enter_context(reporting)
        if stage != "fit":
            return
        limits = {"batches": trainer.max_steps, "epochs": trainer.max_epochs or -1}
        lengths = {unit: limit for unit, limit in limits.items() if limit != -1}
        self._bridge.require_length(lengths, "max_steps or max_epochs")
        self._fit = Fit(self._bridge, trainer)
        self._until_teardown.callback(setattr, self, "_fit", None)
        self._until_teardown.enter_context(self._fit.running())

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._fit:
            self._fit.note_optimizers()

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._fit and not trainer.sanity_checking:
            self._fit.note_validation()

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if self._fit and self._bridge.is_fitting:
            self._fit.sign(checkpoint)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        """Let go of the `trainer` and its `pl_module`, as a `stage` ends."""
        self._until_teardown.close()

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self._until_teardown.close()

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


def _open_context(trainer: "Trainer") -> core.Context:
    """Open the Core API context for a callback that was given none.

    A plain script whose trainer has our logger goes on with that logger's trial.
    """
    spec = managed_spec()
    if spec and spec.uuid in _managed and not attempt_of(_managed[spec.uuid]).is_closed:
        return _managed[spec.uuid]
    ranks = core.DistributedContext(
        rank=trainer.global_rank,
        size=trainer.world_size,
        local_rank=trainer.local_rank,
        local_size=trainer.world_size // trainer.num_nodes,
        cross_rank=trainer.node_rank,
        cross_size=trainer.num_nodes,
        chief_ip=trainer._accelerator_connector.cluster_environment.main_address,  # noqa: SLF001
    )
    shared = None if spec else ranks.broadcast(_loggers_attempt(trainer))
    if shared:
        manual = core.TensorboardMode.MANUAL
        return core.Context(shared, ranks, tensorboard_mode=manual, _is_guest=True)
    context = core.init(distributed=ranks)
    context.start()
    if spec:
        _managed[spec.uuid] = context
    return context


def _loggers_attempt(trainer: "Trainer") -> AttemptSpec | None:
    links = (recorder_of(each.run).link for each in trainer.loggers if isinstance(each, Logger))
    return next((link.spec for link in links if link), None)
