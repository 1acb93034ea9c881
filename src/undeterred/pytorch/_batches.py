"""Walk a batch of any shape: to move it, to change its tensors, or to measure it."""

import collections
import copy
import dataclasses
import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

logger = logging.getLogger("undeterred.pytorch")

TorchData = dict[str, torch.Tensor] | Sequence[torch.Tensor] | torch.Tensor

_STAY_ON_THE_HOST = (str, bytes, numbers.Number, np.generic, np.ndarray, type(None))


def map_leaves(change: Callable[[Any], Any], data: Any) -> Any:
    """Change whatever is not a container. Every container keeps its type."""
    if isinstance(data, torch.Tensor):
        return change(data)
    if type(data) in (list, tuple):
        return type(data)([map_leaves(change, item) for item in data])
    if callable(getattr(type(data), "to", None)):  # It knows its own parts best.
        return change(data)
    if isinstance(data, tuple):
        items = [map_leaves(change, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if isinstance(data, dict | list | collections.UserDict):
        changed = copy.copy(data)
        for key, item in enumerate(data) if isinstance(data, list) else data.items():
            changed[key] = map_leaves(change, item)
        return changed
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, map_leaves(change, getattr(data, field.name)))
        return record
    return change(data)


def mover(device: torch.device, warned_types: set[type]) -> Callable[[Any], Any]:
    """The change that `to_device` makes to each leaf."""
    # Only a copy to a GPU is safe to leave unfinished: the GPU's own queue orders what follows.
    non_blocking = device.type == "cuda"
    to_host = device == torch.device("cpu")

    def move(leaf: Any) -> Any:
        if to_host and type(leaf) is torch.Tensor and leaf.is_cpu:
            return leaf  # As `to` would, in a fraction of its time.
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            leaf = torch.from_numpy(np.require(leaf, requirements=["C", "W"]))
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        if callable(getattr(type(leaf), "to", None)):
            return leaf.to(device)
        if not isinstance(leaf, _STAY_ON_THE_HOST) and type(leaf) not in warned_types:
            warned_types.add(type(leaf))
            logger.warning("A %s has no `to` method, so it is not moved.", type(leaf).__name__)
        return leaf

    return move


def to_device(data: Any, device: torch.device | str, warned_types: set[type] | None = None) -> Any:
    """Move tensors, numeric arrays and objects with a `to` method, however deeply nested.

    Args:
        data: A batch of any shape. Its containers keep their types.
        device: Where to move it.
        warned_types: The types that could not be moved, each of which is warned of once.
    """
    warned = set() if warned_types is None else warned_types
    return map_leaves(mover(torch.device(device), warned), data)


def data_length(data: Any) -> int:
    """Count the samples in the batch `data`, by its first tensor, array or list of text."""
    if isinstance(data, torch.Tensor | np.ndarray) and data.ndim:
        return len(data)
    parts: list[Any] = []
    if isinstance(data, Mapping):
        parts = list(data.values())
    elif isinstance(data, list | tuple):
        if data and isinstance(data[0], str | bytes | numbers.Number):
            return len(data)
        parts = list(data)
    elif dataclasses.is_dataclass(data):
        parts = [getattr(data, field.name) for field in dataclasses.fields(data)]
    if not parts:
        raise TypeError(f"Cannot tell how many samples a {type(data).__name__} holds.")
    return data_length(parts[0])
