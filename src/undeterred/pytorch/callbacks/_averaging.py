"""Keep an exponential moving average of the weights, and validate with it."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.harness import Trainer, arguments
from undeterred.harness.context import state_of
from undeterred.pytorch._parallel import unwrapped
from undeterred.pytorch._updates import parameters_of
from undeterred.pytorch.callbacks._trial import TorchCallback, at_least_float32, parameter_names

_Weights = dict[torch.nn.Parameter, torch.Tensor]


class WeightAveraging(TorchCallback):
    """Keep an exponential moving average of the parameters, and validate with it.

    Buffers stay the models' own. A checkpoint's `averaged_models_state_dict` holds a whole state
    dict for each model.

    Args:
        decay: Each optimizer step moves the average `1 - decay` of the way.
        start_step: The average starts from the first update after this many batches.
    """

    def __init__(self, decay: float = 0.999, *, start_step: int = 0) -> None:
        self._decay = arguments.number("decay", decay, least=0, below=1)
        self._start_step = arguments.whole_number("start_step", start_step, least=0)
        self._averages: _Weights = {}

    def state_dict(self) -> dict[str, Any]:
        names = parameter_names(self._context)
        return {"averages": {n: self._averages[p] for p, n in names.items() if p in self._averages}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["averages"]
        names = parameter_names(self._context)
        self._averages = {p: saved[n].to(p.device) for p, n in names.items() if n in saved}

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        if sum(isinstance(each, WeightAveraging) for each in trainer.callbacks.values()) > 1:
            raise InvalidExperimentException(
                "A trial can have only one WeightAveraging, as it validates with one average."
            )
        if not state_of(trainer.context).is_resuming:
            self._averages = {}

    def on_after_optimizer_step(self, trainer: Trainer, model: Any, optimizer: Any) -> None:
        if trainer.global_step < self._start_step:
            return
        averages, latest = [], []
        for parameter in parameters_of(optimizer):
            if (average := self._averages.get(parameter)) is not None:
                averages.append(average)
                latest.append(parameter.detach().to(average.dtype))
            elif parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                # In half precision, a move of a thousandth of the way would be rounded off.
                dtype = at_least_float32(parameter)
                self._averages[parameter] = parameter.detach().to(dtype, copy=True)
        if averages:
            torch._foreach_lerp_(averages, latest, 1 - self._decay)

    def on_enter_validate_all(self, trainer: Trainer, stack: ExitStack, *_: Any) -> None:
        stack.callback(_assign, {p: p.detach().clone() for p in self._averages})
        _assign(self._averages)

    def on_save_checkpoint(self, trainer: Trainer, state_dict: dict[str, Any]) -> None:
        """These are tensors that the checkpoint holds already, so the file does not grow."""
        states = [unwrapped(model).state_dict(keep_vars=True) for model in self._context.models]
        for state in states:
            for name, value in state.items():
                if isinstance(value, torch.nn.Parameter):
                    state[name] = self._averages.get(value, value).detach()
        state_dict["averaged_models_state_dict"] = states

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        if not self._averages and trainer.global_step >= trainer.loop.max_steps:
            self._warn_of_no_updates()


def _assign(weights: Mapping[torch.nn.Parameter, torch.Tensor]) -> None:
    for parameter, value in weights.items():
        parameter.data.copy_(value)  # Through `data`, so that autograd sees no change.
