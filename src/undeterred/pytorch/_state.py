"""What a checkpoint holds of a trial, in Determined's layout."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from undeterred.errors import InvalidExperimentException
from undeterred.pytorch._context import PyTorchTrialContext, torch_state_of
from undeterred.pytorch._parallel import unwrapped
from undeterred.pytorch._updates import parameters_of

logger = logging.getLogger("undeterred.pytorch")

STATE_FILE = "state_dict.pth"
# The one key that Determined's layout lacks: what each rank needs in order to resume exactly.
EXACT_KEY = "undeterred"


def shared_state(context: PyTorchTrialContext) -> dict[str, Any]:
    """The state that is the same on every rank."""
    state: dict[str, Any] = {
        "models_state_dict": [unwrapped(model).state_dict() for model in context.models],
        "optimizers_state_dict": [optimizer.state_dict() for optimizer in context.optimizers],
        "lr_schedulers_state_dict": [wrapped.state_dict() for wrapped in context.lr_schedulers],
    }
    if (scaler := torch_state_of(context).updates.scaler) is not None:
        state["scaler_state_dict"] = scaler.state_dict()
    return state


def load_models(context: PyTorchTrialContext, state: Mapping[str, Any]) -> None:
    for model, saved in _paired(context.models, state["models_state_dict"], "models"):
        unwrapped(model).load_state_dict(saved)


def load_shared_state(context: PyTorchTrialContext, state: Mapping[str, Any]) -> None:
    load_models(context, state)
    for holders, key in (
        (context.optimizers, "optimizers"),
        (context.lr_schedulers, "lr_schedulers"),
    ):
        if saved_states := state.get(f"{key}_state_dict"):
            for holder, saved in _paired(holders, saved_states, key):
                load_in_place(holder, saved)
        elif holders:
            logger.warning("The checkpoint holds no state for the trial's %s.", key)
    scaler = torch_state_of(context).updates.scaler
    if scaler is not None and state.get("scaler_state_dict"):
        scaler.load_state_dict(state["scaler_state_dict"])


def load_in_place(holder: Any, saved: Any) -> None:
    """Load state, but keep an optimizer's group dicts, to which a trial may refer."""
    groups = getattr(holder, "param_groups", None)
    holder.load_state_dict(saved)
    if type(groups) is list and vars(holder).get("param_groups", groups) is not groups:
        replaced = holder.param_groups
        for group, loaded in zip(groups, replaced, strict=True):
            if group is not loaded:
                group.clear()
                group.update(loaded)
        # A wrapper, such as SAM, shares them with the optimizer inside it.
        for part in (holder, *vars(holder).values()):
            if (
                isinstance(part, torch.optim.Optimizer)
                and vars(part).get("param_groups") is replaced
            ):
                part.param_groups = groups


def gradients(context: PyTorchTrialContext) -> dict[int, torch.Tensor]:
    """Gradients that no optimizer step has used up yet, by the position of their parameter."""
    grads = enumerate(parameter.grad for parameter in _parameters(context))
    return {index: grad.detach() for index, grad in grads if grad is not None}


def load_gradients(context: PyTorchTrialContext, saved: Mapping[int, torch.Tensor]) -> None:
    for index, parameter in enumerate(_parameters(context)):
        parameter.grad = None
        if index not in saved:
            continue
        grad = saved[index].to(parameter.device)
        if context.distributed.size > 1 and parameter.requires_grad:
            # DDP averages only the gradients that it has seen a backward pass produce.
            parameter.backward(torch.zeros_like(grad))
        # A dense one takes the parameter's memory layout.
        parameter.grad = grad if grad.is_sparse else torch.empty_like(parameter).copy_(grad)


def mean_gradients(ranks: Sequence[Mapping[str, Any]]) -> dict[int, torch.Tensor]:
    """What the ranks' partial gradients would have come to, for another number of ranks."""
    totals: dict[int, torch.Tensor] = {}
    for rank in ranks:
        for index, grad in rank["gradients"].items():
            totals[index] = totals[index] + grad if index in totals else grad
    return {index: total / len(ranks) for index, total in totals.items()}


def _parameters(context: PyTorchTrialContext) -> list[torch.nn.Parameter]:
    of_models = [parameter for model in context.models for parameter in model.parameters()]
    of_optimizers = [p for optimizer in context.optimizers for p in parameters_of(optimizer)]
    return list(dict.fromkeys([*of_models, *of_optimizers]))


def _paired(holders: Sequence[Any], saved: Sequence[Any], what: str) -> list[tuple[Any, Any]]:
    if len(holders) != len(saved):
        raise InvalidExperimentException(
            f"The checkpoint holds {len(saved)} {what}, but the trial wraps {len(holders)}."
        )
    return list(zip(holders, saved, strict=True))
