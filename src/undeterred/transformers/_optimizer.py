"""Load a checkpoint into a trainer's optimizer, and keep the settings that the user chose."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from undeterred.harness.torch.optimizers import (
    OptimizerSettings,
    read_settings,
    retuned_states,
    take_moments,
    write_settings,
)

logger = logging.getLogger("undeterred.transformers")


def is_sharded(trainer: Trainer) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)


def steppers(trainer: Any) -> list[Any]:
    """The optimizer, the scheduler and its functions, which no checkpoint holds."""
    scheduler = trainer.lr_scheduler
    return [trainer.optimizer, scheduler, *getattr(scheduler, "lr_lambdas", ())]


class Optimizer:
    """A trainer's optimizer and scheduler, as they were built."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._optimizer, self._scheduler = trainer.optimizer, trainer.lr_scheduler
        # Accelerate has wrapped an optimizer that the script made with its scheduler.
        own = getattr(self._scheduler, "optimizer", self._optimizer)
        self._optimizer_settings = OptimizerSettings(
            [own], [self._scheduler], [self._scheduler.state_dict()]
        )

    def write_settings(self, folder: Path) -> None:
        write_settings(
            folder, self._optimizer_settings, self._trainer.model, [self._trainer.optimizer]
        )

    def take_moments(self, folder: Path) -> None:
        """Warm-start the optimizer, if it is of the same kind as the source's."""
        if (folder / OPTIMIZER_NAME).exists():
            states = [_load(folder / OPTIMIZER_NAME)]
            take_moments(folder, states, self._trainer.model, [self._optimizer])

    def load_for_a_fork(
        self, load: Callable[[], None], folder: Path, rate: float | None, *, is_chief: bool
    ) -> None:
        """`load` is the trainer's own way. `rate` is all that some checkpoints say of settings."""
        has_settings = read_settings(folder) is not None
        if is_sharded(self._trainer) or not has_settings:
            load()
            if has_settings:
                retuned_states(
                    self._optimizer_settings, [], [], folder, can_apply=False, is_chief=is_chief
                )
            else:
                self._change_rate(rate)
            return
        states = [_load(folder / OPTIMIZER_NAME)], [_load(folder / SCHEDULER_NAME)]
        (optimizer,), (scheduler,) = retuned_states(
            self._optimizer_settings, *states, folder, can_apply=True, is_chief=is_chief
        )
        self._optimizer.load_state_dict(optimizer)
        self._scheduler.load_state_dict(scheduler)
        if isinstance(schedule := self._scheduler, torch.optim.lr_scheduler.LambdaLR):
            # The warm-up and the length are inside its functions, where no setting shows.
            parts = (self._optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas)
            for group, base, share in zip(*parts, strict=False):
                group["lr"] = base * share(schedule.last_epoch)
            schedule._last_lr = [group["lr"] for group in self._optimizer.param_groups]  # noqa: SLF001

    def _change_rate(self, then: float | None) -> None:
        now, groups = self._optimizer.defaults.get("lr"), self._optimizer.param_groups
        if not then or now is None:
            return
        if any(group.get("initial_lr", then) != then for group in groups):
            logger.warning(
                "The optimizer's groups have rates of their own, and keep the checkpoint's."
            )
        elif then != now:
            for group in groups:
                for key in group.keys() & {"lr", "initial_lr"}:
                    group[key] = now * (group[key] / then)
            state = self._scheduler.state_dict()
            for key in state.keys() & {"base_lrs", "_last_lr"}:
                state[key] = [now * (rate / then) for rate in state[key]]
            self._scheduler.load_state_dict(state)


def _load(path: Path) -> dict[str, Any]:
    return dict(torch.load(path, map_location="cpu", weights_only=True))
