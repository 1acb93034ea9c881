"""The one way to hook into training, whatever the framework."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from undeterred.harness.plan import TrainingLoop, ValidationLoop
from undeterred.harness.trainer import Trainer


class Callback:
    """Override the hooks you need; the others cost nothing. They are listed in firing order.

    Hooks run on every rank, except those for saving, which run on the chief. What a hook pushes
    onto a `stack` is unwound when that phase ends, even by an error. `batch_idx` counts within
    the segment or validation, and `trainer.global_step` counts all batches completed.
    """

    def state_dict(self) -> dict[str, Any]:
        """What to keep in a checkpoint, so that a resumed trial carries on exactly."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    # Set-up, before the data loaders are built.

    def pre_setup(self, trainer: Trainer) -> None: ...

    def setup(self, trainer: Trainer) -> None: ...

    def post_setup(self, trainer: Trainer) -> None: ...

    # The fit, which begins by loading a checkpoint if there is one.

    def on_enter_fit(
        self,
        trainer: Trainer,
        stack: ExitStack,
        train_dataloader: Any,
        val_dataloader: Any,
        loop: TrainingLoop,
    ) -> None: ...

    def on_before_load_checkpoint(self, trainer: Trainer, ckpt_path: Path) -> None: ...

    def preprocess_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None: ...

    def on_load_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None: ...

    def on_load_trainer_state(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Only when a trial resumes, and not when it starts from another trial's checkpoint."""

    def on_fit_start(
        self, trainer: Trainer, train_dataloader: Any, val_dataloader: Any, loop: TrainingLoop
    ) -> None: ...

    # A segment.

    def on_enter_train(
        self,
        trainer: Trainer,
        stack: ExitStack,
        train_dataloader: Any,
        loop: TrainingLoop,
        loop_idx: int,
    ) -> None: ...

    def on_train_start(
        self, trainer: Trainer, model: Any, train_dataloader: Any, loop: TrainingLoop, loop_idx: int
    ) -> None: ...

    # A training batch.

    def on_train_epoch_start(self, trainer: Trainer, model: Any, epoch_idx: int) -> None: ...

    def on_train_batch_start(
        self, trainer: Trainer, model: Any, batch: Any, batch_idx: int
    ) -> None: ...

    def on_train_step_start(self, trainer: Trainer, model: Any, batch: Any) -> None: ...

    def on_before_forward(
        self, trainer: Trainer, model: Any, batch: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> None: ...

    def on_after_forward(self, trainer: Trainer, model: Any, outputs: Any, batch: Any) -> None: ...

    def on_before_backward(self, trainer: Trainer, model: Any, outputs: Any) -> None: ...

    def on_after_backward(self, trainer: Trainer, model: Any, outputs: Any) -> None: ...

    # An update, which with gradient accumulation follows only some batches.

    def on_before_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Any) -> None: ...

    def on_after_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Any) -> None: ...

    def on_before_optimizer_zero_grad(
        self, trainer: Trainer, model: Any, optimizer: Any
    ) -> None: ...

    def on_after_optimizer_zero_grad(
        self, trainer: Trainer, model: Any, optimizer: Any
    ) -> None: ...

    def on_before_scheduler_step(
        self, trainer: Trainer, model: Any, optimizer: Any, scheduler: Any
    ) -> None: ...

    def on_after_scheduler_step(
        self, trainer: Trainer, model: Any, optimizer: Any, scheduler: Any
    ) -> None: ...

    # The end of the batch, of the workload, and of the segment.

    def on_train_step_end(self, trainer: Trainer, model: Any, outputs: Any, batch: Any) -> None: ...

    def on_train_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None: ...

    def on_train_epoch_end(self, trainer: Trainer, model: Any, epoch_idx: int) -> None: ...

    def on_train_metrics(
        self, trainer: Trainer, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        """After each training report."""

    def on_train_end(
        self, trainer: Trainer, model: Any, loop: TrainingLoop, loop_idx: int
    ) -> None: ...

    # A validation.

    def on_enter_validate_all(
        self,
        trainer: Trainer,
        stack: ExitStack,
        val_dataloaders: list[Any],
        loop: ValidationLoop,
        ckpt_paths: None,
    ) -> None:
        """The stack lasts through `run_validation`. A trial validates one loader, as it stands."""

    def on_enter_validate(
        self, trainer: Trainer, stack: ExitStack, val_dataloader: Any, loop: ValidationLoop
    ) -> None: ...

    def on_validate_start(
        self, trainer: Trainer, model: Any, val_dataloader: Any, loop: ValidationLoop
    ) -> None: ...

    def on_validate_epoch_start(self, trainer: Trainer, model: Any) -> None: ...

    def on_validate_batch_start(
        self, trainer: Trainer, model: Any, batch: Any, batch_idx: int
    ) -> None: ...

    def on_validate_step_start(self, trainer: Trainer, model: Any, batch: Any) -> None: ...

    def on_validate_step_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any
    ) -> None: ...

    def on_validate_batch_end(
        self, trainer: Trainer, model: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None: ...

    def on_validate_epoch_end(
        self, trainer: Trainer, model: Any, outputs: list[dict[str, Any]]
    ) -> None:
        """`outputs` holds the metrics of each of this rank's batches."""

    def on_validate_metrics(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        """Before the reduced metrics are reported. The chief's changes are reported too."""

    def on_validate_end(self, trainer: Trainer, model: Any, loop: ValidationLoop) -> None: ...

    def run_validation(self, trainer: Trainer, loop_idx: int | None, is_last: bool) -> None:
        """For a further evaluation of your own. Before any training, `loop_idx` is None."""

    # Saving.

    def on_save_trainer_state(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """Add what only a resume of this trial should get back."""

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None: ...

    def postprocess_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None: ...

    def on_after_save_checkpoint(self, trainer: Trainer, ckpt_path: Path) -> None:
        """The folder is written, and files added to it now are stored. Training waits."""

    def on_checkpoint_stored(self, trainer: Trainer, uuid: str) -> None:
        """On every rank, once the checkpoint can be listed. Training waits."""

    # The end.

    def on_fit_end(self, trainer: Trainer, loop: TrainingLoop) -> None: ...

    def on_train_exception(self, trainer: Trainer, exception: BaseException) -> None: ...

    def on_validate_exception(self, trainer: Trainer, exception: BaseException) -> None: ...

    def on_fit_exception(self, trainer: Trainer, exception: BaseException) -> None: ...

    def finalize(self) -> None:
        """Always runs, in the reverse order of the callbacks."""
