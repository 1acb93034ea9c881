"""Backward passes and optimizer steps, with gradient accumulation and loss scaling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.pytorch._parallel import Phase, StrayGradients
from undeterred.pytorch._schedulers import LRScheduler, scheduler_in, steps_due

HOOKS = frozenset(
    f"on_{when}_{what}"
    for when in ("before", "after")
    for what in ("backward", "optimizer_step", "optimizer_zero_grad", "scheduler_step")
)


class Updates:
    """Runs backward passes, and steps optimizers and schedulers when they are due."""

    def __init__(self, phase: Phase, averages_by_default: bool) -> None:
        self._phase = phase
        self._averages_by_default = averages_by_default
        self._scaler_was_used = False
        self.averaging: dict[int, bool] = {}  # By the optimizer's id, where it differs.
        self.scaler: Any = None
        self.scales_automatically = False
        # Set on several ranks.
        self.stray_gradients: StrayGradients | None = None
        # Fires a hook with the model as its first argument. None while no callback listens.
        self.fire: Callable[..., None] | None = None

    def backward(
        self,
        loss: torch.Tensor,
        gradient: torch.Tensor | None,
        retain_graph: bool,
        create_graph: bool,
    ) -> None:
        if self.fire:
            self.fire("on_before_backward", {"loss": loss})
        scaled = self.scaler.scale(loss) if self.scales_automatically else loss
        scaled.backward(gradient, retain_graph or create_graph, create_graph)
        if self.stray_gradients and not self._phase.is_accumulating:
            self.stray_gradients.average()
        if self.fire:
            self.fire("on_after_backward", {"loss": loss})

    def step(
        self, optimizer: Any, clip_grads: Callable[..., Any] | None, zero_grads: bool, scaler: Any
    ) -> None:
        if self.stray_gradients and not self._phase.is_accumulating:
            self.stray_gradients.before_step()
        if self._phase.aggregation_frequency > 1 and not self._finish_window(optimizer, zero_grads):
            return
        fire = self.fire
        if self.scales_automatically and scaler is None:
            scaler, self._scaler_was_used = self.scaler, True
            if clip_grads or fire:
                scaler.unscale_(optimizer)
        if fire:
            fire("on_before_optimizer_step", optimizer)
        if clip_grads:
            clip_grads(parameters_of(optimizer))
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
        if fire:
            fire("on_after_optimizer_step", optimizer)
        if zero_grads:
            if fire:
                fire("on_before_optimizer_zero_grad", optimizer)
            optimizer.zero_grad()
            if fire:
                fire("on_after_optimizer_zero_grad", optimizer)

    def finish_batch(
        self,
        completed: int,
        schedulers: Sequence[LRScheduler],
        epoch_length: int,
        epoch_offset: int,
    ) -> None:
        if self.stray_gradients:
            self._phase.called.clear()
        if self._scaler_was_used:
            self._scaler_was_used = False
            self.scaler.update()
        window = self._phase.aggregation_frequency
        for wrapped in schedulers if completed % window == 0 else ():
            for _ in range(steps_due(wrapped, completed, window, epoch_length, epoch_offset)):
                if not self.fire:
                    wrapped.step()
                    continue
                scheduler = scheduler_in(wrapped)
                optimizer = getattr(scheduler, "optimizer", None)
                self.fire("on_before_scheduler_step", optimizer, scheduler)
                wrapped.step()
                self.fire("on_after_scheduler_step", optimizer, scheduler)

    def _finish_window(self, optimizer: Any, zero_grads: bool) -> bool:
        """Return False while gradients are still accumulating."""
        if not zero_grads:
            raise InvalidExperimentException(
                "auto_zero_grads=False cannot be used with an aggregation_frequency above 1."
            )
        if self._phase.is_accumulating:
            return False
        if self.averaging.get(id(optimizer), self._averages_by_default):
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    parameter.grad.div_(self._phase.aggregation_frequency)
        return True


def parameters_of(optimizer: Any) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
