"""The one way to hook into training, whatever the framework."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from undeterred.harness.plan import TrainingLoop, ValidationLoop
from undeterred.harness.trainer import Trainer


class Callback:
    """Hooks into training, in any framework. Override the hooks you need; the others cost nothing.

    They are listed in firing order. They run on every rank, except those for saving, which run on
    the chief. Their arguments are passed by position, and have one meaning throughout:

    `trainer` is the trial in training, and `model` its first wrapped model. `loop` describes the
    segment or validation, `loop_idx` numbers the segment, and `batch_idx` counts each `batch`
    within it. `epoch_idx` counts from 0. `outputs` is what the step or the forward pass gave.
    `train_dataloader` and `val_dataloader` are the trial's loaders, and `optimizer` and `scheduler`
    those being stepped. What a hook pushes onto a `stack` is unwound when that phase ends, even by
    an error. `state_dict` is what a checkpoint holds, and `ckpt_path` its folder.
    """

    def state_dict(self) -> dict[str, Any]:
        """Return what to keep in a checkpoint, so that a resumed trial carries on exactly."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the `state_dict` that a checkpoint holds for this callback."""

    # Set-up, before the data loaders are built.

    def pre_setup(self, trainer: Trainer) -> None:
        """Set up, with the `trainer`, before any callback's `setup`."""

    def setup(self, trainer: Trainer) -> None:
        """Set up, with the `trainer`, before the data loaders are built."""

    def post_setup(self, trainer: Trainer) -> None:
        """Set up, with the `trainer`, after every callback's `setup`."""

    # The fit, which begins by loading a checkpoint if there is one.

    def on_enter_fit(
        self,
        trainer: Trainer,
        stack: ExitStack,
        train_dataloader: Any,
        val_dataloader: Any,
        loop: TrainingLoop,
    ) -> None:
        """Called first in the fit. `loop` spans all the training that is left."""

    def on_before_load_checkpoint(self, trainer: Trainer, ckpt_path: Path) -> None:
        """Called before the checkpoint that the attempt starts from is read."""

    def preprocess_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Change a checkpoint's `state_dict` before the `trainer` loads it."""

    def on_load_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Called once the callbacks have their state back."""

    def on_load_trainer_state(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Called on a resume, and not on a start from another trial's checkpoint."""

    def on_fit_start(
        self, trainer: Trainer, train_dataloader: Any, val_dataloader: Any, loop: TrainingLoop
    ) -> None:
        """Called once any checkpoint is loaded, before training or validating."""

    # A segment.

    def on_enter_train(
        self,
        trainer: Trainer,
        stack: ExitStack,
        train_dataloader: Any,
        loop: TrainingLoop,
        loop_idx: int,
    ) -> None:
        """Called first in a segment: the training between two validations."""

    def on_train_start(
        self, trainer: Trainer, model: Any, train_dataloader: Any, loop: TrainingLoop, loop_idx: int
    ) -> None:
        """Called before a segment's first batch."""

    # A training batch.

    def on_train_epoch_start(self, trainer: Trainer, model: Any, epoch_idx: int) -> None:
        """Called before an epoch's first batch is loaded."""

    def on_train_batch_start(
        self, trainer: Trainer, model: Any, batch: Any, batch_idx: int
    ) -> None:
        """Called once a training batch is loaded."""

    def on_train_step_start(self, trainer: Trainer, model: Any, batch: Any) -> None:
        """Called just before the trial trains on a batch."""

    def on_before_forward(
        self, trainer: Trainer, model: Any, batch: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        """Called before a forward pass in training. It may edit the call's `args` and `kwargs`."""

    def on_after_forward(self, trainer: Trainer, model: Any, outputs: Any, batch: Any) -> None:
        """Called after a forward pass in training."""

    def on_before_backward(self, trainer: Trainer, model: Any, outputs: Any) -> None:
        """Called before a backward pass, with the loss in `outputs`."""

    def on_after_backward(self, trainer: Trainer, model: Any, outputs: Any) -> None:
        """Called after a backward pass, with the loss in `outputs`."""

    # An update, which with gradient accumulation follows only some batches.

    def on_before_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Any) -> None:
        """Called before gradients are clipped and an optimizer steps."""

    def on_after_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Any) -> None:
        """Called after an optimizer has stepped."""

    def on_before_optimizer_zero_grad(self, trainer: Trainer, model: Any, optimizer: Any) -> None:
        """Called before an optimizer's gradients are zeroed."""

    def on_after_optimizer_zero_grad(self, trainer: Trainer, model: Any, optimizer: Any) -> None:
        """Called after an optimizer's gradients are zeroed."""

    def on_before_scheduler_step(
        self, trainer: Trainer, model: Any, optimizer: Any, scheduler: Any
    ) -> None:
        """Called before the loop steps a scheduler."""

    def on_after_scheduler_step(
        self, trainer: Trainer, model: Any, optimizer: Any, scheduler: Any
    ) -> None:
        """Called after the loop has stepped a scheduler."""

    # The end of the batch, of the workload, and of the segment.

    def on_train_step_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any) -> None:
        """Called just after the trial has trained on a batch."""

    def on_train_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Called last for a training batch."""

    def on_train_epoch_end(self, trainer: Trainer, model: Any, epoch_idx: int) -> None:
        """Called after an epoch's last batch."""

    def on_train_metrics(
        self, trainer: Trainer, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        """Called after each training report, with its `avg_metrics` and `batch_metrics`."""

    def on_train_end(self, trainer: Trainer, model: Any, loop: TrainingLoop, loop_idx: int) -> None:
        """Called after a segment's last batch."""

    # A validation.

    def on_enter_validate_all(
        self,
        trainer: Trainer,
        stack: ExitStack,
        val_dataloaders: list[Any],
        loop: ValidationLoop,
        ckpt_paths: None,
    ) -> None:
        """Called first in a validation, with a `stack` that lasts through `run_validation`.

        A trial validates one loader with its present weights, so `val_dataloaders` is a list of one
        and `ckpt_paths` is None.
        """

    def on_enter_validate(
        self, trainer: Trainer, stack: ExitStack, val_dataloader: Any, loop: ValidationLoop
    ) -> None:
        """Called next, with a `stack` that is unwound before `run_validation`."""

    def on_validate_start(
        self, trainer: Trainer, model: Any, val_dataloader: Any, loop: ValidationLoop
    ) -> None:
        """Called before the trial validates."""

    def on_validate_epoch_start(self, trainer: Trainer, model: Any) -> None:
        """Called before a validation's first batch."""

    def on_validate_batch_start(
        self, trainer: Trainer, model: Any, batch: Any, batch_idx: int
    ) -> None:
        """Called once a validation batch is loaded."""

    def on_validate_step_start(self, trainer: Trainer, model: Any, batch: Any) -> None:
        """Called just before the trial evaluates a batch."""

    def on_validate_step_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any) -> None:
        """Called just after the trial has evaluated a batch."""

    def on_validate_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Called last for a validation batch."""

    def on_validate_epoch_end(
        self, trainer: Trainer, model: Any, outputs: list[dict[str, Any]]
    ) -> None:
        """Called after the last batch. `outputs` has the metrics of each of this rank's batches."""

    def on_validate_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        """Called before the reduced `metrics` are reported, with the chief's changes to them."""

    def on_validate_end(self, trainer: Trainer, model: Any, loop: ValidationLoop) -> None:
        """Called once a validation is reported."""

    def run_validation(self, trainer: Trainer, loop_idx: int | None, is_last: bool) -> None:
        """Run a further evaluation of your own, and record it with `trainer.run.log`.

        Args:
            trainer: The trial in training.
            loop_idx: The segment that has just ended, or None before the first.
            is_last: Whether this is the trial's last step.
        """

    # Saving.

    def on_save_trainer_state(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Add to `state_dict` what only a resume of this trial should get back."""

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Add to the `state_dict` that is about to be saved."""

    def postprocess_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Change the `state_dict` that the `trainer` saves, once all callbacks have added to it."""

    def on_after_save_checkpoint(self, trainer: Trainer, ckpt_path: Path) -> None:
        """Called once the folder is written. Files added now are stored, and training waits."""

    def on_checkpoint_stored(self, trainer: Trainer, uuid: str) -> None:
        """Called on every rank once the checkpoint `uuid` can be listed. Training waits."""

    # The end.

    def on_fit_end(self, trainer: Trainer, loop: TrainingLoop) -> None:
        """Called when the fit has ended without an error."""

    def on_train_exception(self, trainer: Trainer, exception: BaseException) -> None:
        """Called with an `exception` that was raised in a segment."""

    def on_validate_exception(self, trainer: Trainer, exception: BaseException) -> None:
        """Called with an `exception` that was raised in a validation."""

    def on_fit_exception(self, trainer: Trainer, exception: BaseException) -> None:
        """Called with any `exception` that ends the fit, after the two hooks above."""

    def finalize(self) -> None:
        """Release what the callback holds. It always runs, in the reverse order of callbacks."""
