"""Move batches to the trial's device, without making a GPU wait for them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from undeterred.harness.arrays import is_plain_tensor
from undeterred.pytorch._batches import map_leaves, mover


class Placement:
    """Moves batches to a device, or with None leaves them as they are."""

    def __init__(self, device: torch.device | None, warned_types: set[type]) -> None:
        self._device = device
        self._move = mover(device, warned_types) if device else None
        self.is_gpu = device is not None and device.type == "cuda"

    def place(self, batches: Iterable[Any], *, read_ahead: bool) -> Iterator[Any]:
        """With `read_ahead`, the next batch travels to a GPU while this one is worked on."""
        move = self._move
        if move is None:
            return iter(batches)
        if self.is_gpu:
            return self._sent_to_gpu(batches, move, read_ahead)
        return (map_leaves(move, batch) for batch in batches)

    @functools.cached_property
    def _copying(self) -> torch.cuda.Stream:
        """One for all passes, as the allocator keeps freed memory for the stream that used it."""
        return torch.cuda.Stream(self._device)

    def _sent_to_gpu(
        self, batches: Iterable[Any], move: Callable[[Any], Any], read_ahead: bool
    ) -> Iterator[Any]:
        """From pinned memory and on a stream of its own, so a copy waits for no computation."""
        copying = self._copying

        def send(leaf: Any) -> Any:
            if not _can_be_pinned(leaf):
                return leaf
            with torch.cuda.stream(copying):
                return move(leaf.pin_memory())

        def receive(leaf: Any) -> Any:
            if is_plain_tensor(leaf) and leaf.is_cuda:
                # Or the allocator could reuse its memory while the model still reads it.
                leaf.record_stream(torch.cuda.current_stream(self._device))
            return move(leaf)

        def sent(batch: Any) -> tuple[Any, Any]:
            return map_leaves(send, batch), copying.record_event()

        under_way: Iterator[Any] = map(sent, batches)
        if read_ahead:
            pairs = itertools.pairwise(itertools.chain(under_way, [None]))
            under_way = (current for current, _ in pairs)
        for batch, arrived in under_way:
            torch.cuda.current_stream(self._device).wait_event(arrived)
            yield map_leaves(receive, batch)


def _can_be_pinned(leaf: Any) -> bool:
    """Pinning keeps the strides, and nothing can be copied into those of an expanded tensor."""
    return is_plain_tensor(leaf) and leaf.is_cpu and 0 not in leaf.stride()
