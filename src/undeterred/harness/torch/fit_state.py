"""The parts of a PyTorch fit that Lightning's and Transformers' checkpoints leave out.

Only those trainers' callbacks come here, so PyTorch has been imported.
"""

import hashlib
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

# By generator, under the names that Lightning gives them.
RandomState = dict[str, Any]

_STOCK_PACKAGES = (
    *("torch", "accelerate", "transformers", "peft", "deepspeed"),
    *("lightning", "pytorch_lightning"),
)


def is_stock(thing: Any) -> bool:
    """Whether a function, or an object's class, is PyTorch's or a trainer's own."""
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _STOCK_PACKAGES


def capture_random_state(*, of_gpus: bool = True) -> RandomState:
    torch = sys.modules["torch"]
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if of_gpus and torch.cuda.is_initialized():
        state["torch.cuda"] = torch.cuda.get_rng_state_all()
    return state


def restore_random_state(state: RandomState) -> None:
    """Set those generators that `state` holds."""
    torch = sys.modules["torch"]
    setters = {
        "python": random.setstate,
        "numpy": np.random.set_state,
        "torch": torch.set_rng_state,
        "torch.cuda": lambda states: torch.cuda.set_rng_state_all(
            states[: torch.cuda.device_count()]
        ),
    }
    for name, value in state.items():
        setters[name](value)


def moved_generators(before: RandomState, after: RandomState) -> set[str]:
    """Those of the CPU's generators in `after` that `before` lacks or holds in another state."""
    are_equal: dict[str, Callable[[Any, Any], Any]] = {
        "python": lambda one, other: one == other,
        "numpy": lambda one, other: one[2:] == other[2:] and np.array_equal(one[1], other[1]),
        "torch": lambda one, other: one.equal(other),
    }
    return {
        name
        for name in after.keys() & are_equal.keys()
        if name not in before or not are_equal[name](before[name], after[name])
    }


def capture_switches(model: Any, *, with_gradients: bool = False) -> dict[str, Any]:
    """What is frozen, what is in evaluation mode, and perhaps the gradients summed so far."""
    parameters = dict(model.named_parameters())
    return {
        "requires_grad": {name: each.requires_grad for name, each in parameters.items()},
        "training": {name: module.training for name, module in model.named_modules()},
        "gradients": {
            name: each.grad.detach().cpu()
            for name, each in parameters.items()
            if with_gradients and each.grad is not None
        },
    }


def restore_switches(model: Any, saved: Mapping[str, Any]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(saved["requires_grad"].get(name, parameter.requires_grad))
        if name in saved["gradients"]:
            parameter.grad = saved["gradients"][name].to(parameter.device)
    for name, module in model.named_modules():
        module.training = saved["training"].get(name, module.training)


class Structure:
    """The objects that a fit starts with. A restart builds these, and none that replace them."""

    def __init__(self, model: Any, steppers: Sequence[Any]) -> None:
        """`steppers` are the optimizers and schedulers."""
        self._model = model
        self._steppers = list(steppers)
        self._parameters = dict(model.named_parameters())
        self._shapes = _shapes(model)
        self._hooks = _hooks(model)

    def has_same_model(self) -> bool:
        """Pruning, for one, replaces parameters, and a hook may mask gradients."""
        parameters, shapes = dict(self._model.named_parameters()), _shapes(self._model)
        return (
            parameters.keys() == self._parameters.keys()
            and all(self._shapes.get(name, shape) == shape for name, shape in shapes.items())
            and self._shapes.keys() <= shapes.keys()
            and self._hooks == _hooks(self._model)
        )

    def has_same_steppers(self, steppers: Sequence[Any]) -> bool:
        return list(map(id, steppers)) == list(map(id, self._steppers))


def build_of(model: Any) -> str:
    """A digest that is the same for models that were built alike, and not loaded or trained since.

    PyTorch counts the writes to each tensor.
    """
    writes = [(name, each._version) for name, each in model.named_parameters()]  # noqa: SLF001
    origin = getattr(model, "name_or_path", "")
    return hashlib.sha256(repr((origin, writes)).encode()).hexdigest()[:16]


def _hooks(model: Any) -> set[int]:
    """The ids of the script's own hooks. Libraries add and remove theirs as they need them."""
    names = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    holders = (*model.modules(), *model.parameters())
    tables = (getattr(holder, name, None) or {} for holder in holders for name in names)
    hooks = ((key, getattr(hook, "func", hook)) for table in tables for key, hook in table.items())
    return {key for key, hook in hooks if not is_stock(hook)}


def _shapes(model: Any) -> dict[str, Any]:
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor.shape for name, tensor in tensors if not is_lazy(tensor)}
