"""Log the norms of gradients and parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.amp.grad_scaler import OptState

from undeterred.harness import Trainer, arguments
from undeterred.harness.context import state_of
from undeterred.pytorch._context import torch_state_of
from undeterred.pytorch._updates import parameters_of
from undeterred.pytorch.callbacks._trial import TorchCallback, at_least_float32, parameter_names

_Norms = dict[torch.nn.Parameter, torch.Tensor]


class Norms(TorchCallback):
    """Log the L2 norms of gradients and parameters, without waiting for a GPU.

    Gradients are accumulated, averaged over ranks and unscaled, but not yet clipped. Parameters are
    as they were before the update.

    Args:
        every: Log at the first update from each multiple of this many batches on.
        per_layer: Whether to log each layer's norms too.
    """

    def __init__(self, *, every: int = 10, per_layer: bool = False) -> None:
        self._every = arguments.whole_number("every", every, least=1)
        self._per_layer = arguments.flag("per_layer", per_layer)
        self._logged_step = 0
        self._of_gradients: _Norms = {}
        self._of_parameters: _Norms = {}

    def state_dict(self) -> dict[str, Any]:
        return {"logged_step": self._logged_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._logged_step = state_dict["logged_step"]

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if not state_of(trainer.context).is_resuming:
            self._logged_step = 0

    def on_before_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Any) -> None:
        if not self._is_chief or not self._is_due(trainer.global_step + 1):
            return
        if not self._of_parameters:
            self._of_parameters = {p: _norm(p) for p in parameter_names(self._context)}
        norms = {p: _norm(p.grad) for p in parameters_of(optimizer) if p.grad is not None}
        if (scale := self._scale_still_in(optimizer)) is not None:
            norms = {p: norm / scale.to(norm.device) for p, norm in norms.items()}
        self._of_gradients |= norms

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        """Log the norms, now that every optimizer has stepped."""
        if self._of_parameters:
            values = self._series("gradient_norm", self._of_gradients)
            trainer.run.log(values | self._series("parameter_norm", self._of_parameters))
            self._of_gradients, self._of_parameters = {}, {}
            self._logged_step = trainer.global_step

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        is_done = trainer.global_step >= trainer.loop.max_steps
        if is_done and not self._logged_step and self._is_due(trainer.global_step):
            self._warn_of_no_updates()

    def _is_due(self, step: int) -> bool:
        return step // self._every > self._logged_step // self._every

    def _scale_still_in(self, optimizer: Any) -> torch.Tensor | None:
        """Return the loss scale, if a trial with its own scaler has left unscaling to the step."""
        scaler = torch_state_of(self._context).updates.scaler
        if scaler is None or not scaler.is_enabled():
            return None
        is_scaled = scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY  # noqa: SLF001
        scale: torch.Tensor | None = scaler._get_scale_async()  # `get_scale` would wait.  # noqa: SLF001
        return scale if is_scaled else None

    def _series(self, title: str, norms: Mapping[Any, torch.Tensor]) -> dict[str, torch.Tensor]:
        names = parameter_names(self._context) if self._per_layer else {}
        groups: dict[str, list[torch.Tensor]] = {}
        for parameter, norm in norms.items():
            on_device = norm.to(self._context.device, non_blocking=norm.is_cpu)
            groups.setdefault(title, []).append(on_device)
            if name := names.get(parameter):
                layer = name.rpartition(".")[0] or name
                groups.setdefault(f"{title}/{layer}", []).append(on_device)
        return {name: _norm(torch.stack(parts)) for name, parts in groups.items()}


def _norm(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach()
    if values.is_sparse:
        values = values.coalesce().values()
    norm: torch.Tensor = torch.linalg.vector_norm(values, dtype=at_least_float32(values))
    return norm
