"""Load a checkpoint into a fit's optimizers, without undoing the settings that the user chose."""

# Lightning has no public way to change the optimizer state that it loads.
# ruff: noqa: SLF001

from pathlib import Path
from typing import TYPE_CHECKING, Any

from undeterred.harness.fits import Resume
from undeterred.harness.torch.optimizers import (
    GroupNames,
    OptimizerSettings,
    regroup,
    retuned_states,
    take_moments,
    write_settings,
)

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Optimizers:
    """A trainer's optimizers and schedulers, as they were built."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._optimizer_settings = OptimizerSettings(
            trainer.optimizers, schedulers, [s.state_dict() for s in schedulers]
        )

    def write_settings(self, folder: Path) -> None:
        trainer = self._trainer
        write_settings(
            folder, self._optimizer_settings, trainer.lightning_module, trainer.optimizers
        )

    def take_moments(self, folder: Path, states: list[dict[str, Any]]) -> None:
        trainer = self._trainer
        if trainer.strategy.lightning_restore_optimizer:  # Not under DeepSpeed or FSDP.
            take_moments(folder, states, trainer.lightning_module, trainer.optimizers)

    def restore(self, resume: Resume, groups: GroupNames | None, *, is_chief: bool) -> None:
        """Load them from the checkpoint that Lightning has read, with any groups added since."""
        trainer = self._trainer
        if resume.is_continued:
            self._retune(resume.folder, is_chief)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if added := getattr(callback, "_internal_optimizer_metadata", None):
                # A fine-tuning callback would add its groups again in the next fit.
                callback._restarting = False
                groups = groups or self._unfreeze(added)
        regroup(trainer.lightning_module, trainer.optimizers, groups or [])
        trainer._checkpoint_connector.restore_optimizers_and_schedulers()

    def _unfreeze(self, added: dict[int, list[dict[str, Any]]]) -> GroupNames:
        """Go by a fine-tuning callback's own record, for a checkpoint that has no other."""
        groups = [[group["params"] for group in added[place]] for place in sorted(added)]
        for name in (name for own in groups for group in own[1:] for name in group):
            self._trainer.lightning_module.get_parameter(name).requires_grad_()
        return groups

    def _retune(self, folder: Path, is_chief: bool) -> None:
        state = self._trainer._checkpoint_connector._loaded_checkpoint
        state["optimizer_states"], state["lr_schedulers"] = retuned_states(
            self._optimizer_settings,
            state.get("optimizer_states", []),
            state["lr_schedulers"],
            folder,
            can_apply=self._trainer.strategy.lightning_restore_optimizer,
            is_chief=is_chief,
        )
