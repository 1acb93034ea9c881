"""Make a model's forward pass run in half precision, or compiled.

The model is changed in place, so its class and its `state_dict` keys stay as they were.
"""

from typing import Any

import torch

from undeterred.pytorch._batches import map_leaves

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def autocast(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """The outputs come back in full precision."""
    if not isinstance(module.forward, _AutocastForward):
        module.forward = _AutocastForward(module, device.type, dtype)


def compile_in_place(module: torch.nn.Module) -> None:
    # Compilation begins at the first function outside PyTorch, and a Sequential reaches none.
    if type(module).forward.__module__.startswith("torch."):
        module.forward = _Forward(module)
    module.compile()


class _Forward:
    """An object and not a closure, so that a copy of the model runs the copy's weights."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._own_forward = vars(module).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._own_forward is None:
            return type(self._module).forward(self._module, *args, **kwargs)
        return self._own_forward(*args, **kwargs)


class _AutocastForward(_Forward):
    def __init__(self, module: torch.nn.Module, device_type: str, dtype: torch.dtype) -> None:
        super().__init__(module)
        self._device_type = device_type
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            outputs = super().__call__(*args, **kwargs)
        return map_leaves(self._widen, outputs)

    def _widen(self, leaf: Any) -> Any:
        is_narrow = isinstance(leaf, torch.Tensor) and leaf.dtype == self._dtype
        return leaf.float() if is_narrow else leaf
