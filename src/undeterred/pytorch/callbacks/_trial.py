"""What the callbacks need to know of a PyTorch trial."""

import logging

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.harness import Callback, Trainer
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._parallel import unwrapped
from undeterred.pytorch._updates import parameters_of

logger = logging.getLogger("undeterred.pytorch")


class TorchCallback(Callback):
    """The base of callbacks that need a `PyTorchTrial`. It refuses any other kind."""

    _context: PyTorchTrialContext

    def setup(self, trainer: Trainer) -> None:
        if not isinstance(trainer.context, PyTorchTrialContext):
            raise InvalidExperimentException(f"{type(self).__name__} needs a PyTorchTrial.")
        self._context = trainer.context

    @property
    def _is_chief(self) -> bool:
        return self._context.distributed.rank == 0

    def _warn_of_no_updates(self) -> None:
        if self._is_chief:
            logger.warning(
                "%s has done nothing, as it saw no update by context.step_optimizer.",
                type(self).__name__,
            )


def parameter_names(context: PyTorchTrialContext) -> dict[torch.nn.Parameter, str]:
    """Every parameter once, under its first name. Some belong to an optimizer and no model."""
    names: dict[torch.nn.Parameter, str] = {}
    for index, model in enumerate(context.models):
        prefix = f"model_{index}" if len(context.models) > 1 else ""
        for name, parameter in unwrapped(model).named_parameters(prefix):
            names.setdefault(parameter, name)
    for index, optimizer in enumerate(context.optimizers):
        for position, parameter in enumerate(parameters_of(optimizer)):
            names.setdefault(parameter, f"optimizer_{index}.{position}")
    return {p: name for p, name in names.items() if not torch.nn.parameter.is_lazy(p)}


def at_least_float32(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
