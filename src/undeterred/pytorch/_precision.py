"""Run a model's forward pass in half precision, and hand its outputs back in full."""

from typing import Any

import torch

from undeterred.pytorch._batches import map_leaves

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def autocast_forward(module: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Changes the module in place, so its class and its `state_dict` keys stay as they were."""
    if not isinstance(module.forward, _AutocastForward):
        module.forward = _AutocastForward(module, device.type, dtype)


class _AutocastForward:
    """An object and not a closure, so that a copy of the model runs the copy's weights."""

    def __init__(self, module: torch.nn.Module, device_type: str, dtype: torch.dtype) -> None:
        self._module = module
        self._own_forward = vars(module).get("forward")
        self._device_type = device_type
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._device_type, self._dtype):
            if self._own_forward is None:
                outputs = type(self._module).forward(self._module, *args, **kwargs)
            else:
                outputs = self._own_forward(*args, **kwargs)
        return map_leaves(self._widen, outputs)

    def _widen(self, leaf: Any) -> Any:
        is_narrow = isinstance(leaf, torch.Tensor) and leaf.dtype == self._dtype
        return leaf.float() if is_narrow else leaf
