"""Copy a checkpoint's state aside, so that training can go on while it is written."""

import copy
from collections.abc import Iterator
from typing import Any

import torch


def tensors_in(state: Any, *, dense: bool = True) -> Iterator[torch.Tensor]:
    """The ordinary tensors in nested containers, or else the sparse, quantized and nested ones."""
    if type(state) in (torch.Tensor, torch.nn.Parameter):
        if dense == (state.layout is torch.strided and not (state.is_quantized or state.is_nested)):
            yield state
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            if not isinstance(item, int | float | str):
                yield from tensors_in(item, dense=dense)


class HostBuffers:
    """Holds one copy of the state, and reuses its memory: fresh pages cost more than copying."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], list[torch.Tensor]] = {}

    def copy(self, state: Any) -> Any:
        """A deep copy of the state in host memory. The previous one must be done with."""
        # Tied weights are separate tensors over the same memory, and are stored once.
        views: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        for tensor in tensors_in(state):
            place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            views.setdefault(place, []).append(tensor)

        buffers = self._take([tensor for tensor, *_ in views.values()])
        # `deepcopy` fails on several of these.
        copies = {id(t): t.detach().to("cpu", copy=True) for t in tensors_in(state, dense=False)}
        with torch.no_grad():
            for buffer, tensors in zip(buffers, views.values(), strict=True):
                buffer.copy_(tensors[0], non_blocking=tensors[0].is_cuda)
                copies.update(dict.fromkeys(map(id, tensors), buffer))
        for device in {tensor.device for tensor, *_ in views.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copy.deepcopy(state, copies)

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
