"""Copy a checkpoint's state aside, so that training can go on while it is written."""

import copy
import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from undeterred.harness.arrays import copy_of
from undeterred.harness.found.pickling import ATOMS


def tensors_in(state: Any) -> Iterator[torch.Tensor]:
    """The dense tensors in nested containers."""
    return filter(_is_dense, _leaves(state))


def _leaves(state: Any) -> Iterator[Any]:
    """What nested containers hold. One of plain values alone, as a random state is, is a leaf."""
    if not isinstance(state, dict | list | tuple):
        yield state
        return
    items = state.values() if isinstance(state, dict) else state
    if ATOMS.issuperset(map(type, items)):
        yield state
        return
    for item in items:
        if type(item) not in ATOMS:
            yield from _leaves(item)
    if metadata := getattr(state, "_metadata", None):  # A model's, with an entry for each layer.
        yield from _leaves(metadata)


def _is_tensor(leaf: Any) -> bool:
    return type(leaf) in (torch.Tensor, torch.nn.Parameter)


def _is_dense(leaf: Any) -> bool:
    is_strided = _is_tensor(leaf) and leaf.layout is torch.strided
    return is_strided and not (leaf.is_quantized or leaf.is_nested)


class HostBuffers:
    """Holds one copy of the state, and reuses its memory: fresh pages cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        # Whether another thread can save and free the copy, with no call to a device or a subclass.
        self.is_plain = True

    def copy(self, state: Any) -> Any:
        """A deep copy of the state in host memory. The previous one must be done with."""
        # Tied weights are separate tensors over the same memory, and are stored once.
        views: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        copies: dict[int, Any] = {}
        for leaf in _leaves(state):
            if _is_dense(leaf):
                place = (leaf.device, leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype)
                views.setdefault(place, []).append(leaf)
            elif _is_tensor(leaf):  # `deepcopy` fails on several sparse kinds.
                copies[id(leaf)] = copy_of(leaf)
            elif type(leaf) in (dict, list, tuple):  # `deepcopy` would take it value by value.
                copies[id(leaf)] = copy.copy(leaf)

        buffers = self._take([tensor for tensor, *_ in views.values()])
        for buffer, tensors in zip(buffers, views.values(), strict=True):
            copies.update(dict.fromkeys(map(id, tensors), buffer))
        _copy_all([(copies[id(tensor)], tensor) for tensor, *_ in views.values()])
        for device in {tensor.device for tensor, *_ in views.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        copied = copy.deepcopy(state, copies)
        made = (each for each in copies.values() if isinstance(each, torch.Tensor))
        self.is_plain = all(_is_tensor(tensor) and tensor.is_cpu for tensor in made)
        return copied

    def _take(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        kinds = [(t.shape, t.stride(), t.dtype, t.is_cuda) for t in tensors]
        reused = [spare.pop() if (spare := self._buffers.get(kind)) else None for kind in kinds]
        # What no longer fits is freed before anything is allocated.
        self._buffers = {}
        buffers = []
        for tensor, kind, buffer in zip(tensors, kinds, reused, strict=True):
            if buffer is None:
                buffer = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            self._buffers.setdefault(kind, []).append(buffer)
            buffers.append(buffer)
        return buffers


def _copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Copy tensors into their buffers.

    One core cannot fill the memory's bandwidth, and a trial often has one thread. So a second takes
    half of the host's tensors, as plain bytes.
    """
    alike = sorted((pair for pair in pairs if _has_same_bytes(*pair)), key=lambda p: p[0].nbytes)
    moves = {id(to): (to.data_ptr(), source.data_ptr(), to.nbytes) for to, source in alike[::2]}
    with ThreadPoolExecutor(1) as helper, torch.no_grad():
        other_half = helper.submit(lambda: [ctypes.memmove(*move) for move in moves.values()])
        for buffer, tensor in pairs:
            if id(buffer) not in moves:
                buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        other_half.result()


def _has_same_bytes(buffer: torch.Tensor, tensor: torch.Tensor) -> bool:
    """A buffer has no gaps, so neither has a tensor with its strides."""
    is_literal = tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return is_literal and buffer.stride() == tensor.stride() and tensor.data_ptr() != 0
