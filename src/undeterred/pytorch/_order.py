"""The order in which a map-style dataset is read, from any batch number onwards.

Batches are numbered through all passes and ranks. An order yields passes, and a pass yields each
batch's indices.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.utils.data as torch_data

from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import _rng
from undeterred.pytorch._data import TorchLoader, index_sampler, sampler_chain

FIXED_SAMPLERS = (list, tuple, range, np.ndarray)
_SEEDED_SAMPLERS = (
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
)
_KNOWN_SAMPLERS = (
    *FIXED_SAMPLERS,
    *_SEEDED_SAMPLERS,
    torch_data.SequentialSampler,
    torch_data.DistributedSampler,
)


class Order(Protocol):
    # How it finds its place again, for the log; None if that is free.
    resumes_by: str | None

    def passes(self, start: int, state: Any) -> Iterator[Iterator[Any]]: ...

    def state(self, number: int) -> Any: ...


def order_of(loader: TorchLoader, seed: int, consumed: Callable[[], int]) -> Order:
    """`consumed` gives the number of the next batch to train on; reading may be ahead of it."""
    outer = index_sampler(loader)
    if loader.batch_sampler is None and type(outer) in _KNOWN_SAMPLERS:
        return _PureOrder(outer, None, seed)
    if type(outer) is torch_data.BatchSampler and type(outer.sampler) in _KNOWN_SAMPLERS:
        return _PureOrder(outer.sampler, outer, seed)
    return _OpaqueOrder(loader, seed, consumed)


def validation_order(loader: TorchLoader, seed: int) -> tuple[list[Any], bool]:
    """One pass, alike on every rank and every time, and whether the loader's shards were undone.

    PyTorch's `DistributedSampler` pads its shards by repeating samples, which would count twice.
    """
    outer = index_sampler(loader)
    is_batched = type(outer) is torch_data.BatchSampler
    inner = outer.sampler if is_batched else outer
    pads = type(inner) is torch_data.DistributedSampler
    order = range(len(inner.dataset)) if pads else _seeded(inner, seed)
    if is_batched:
        order = torch_data.BatchSampler(order, outer.batch_size, outer.drop_last)
    with _rng.isolated(seed):
        return list(order), pads


def _seeded(sampler: Any, seed: int) -> Any:
    if type(sampler) in _SEEDED_SAMPLERS:
        sampler = copy.copy(sampler)
        sampler.generator = torch.Generator().manual_seed(seed)
    return sampler


def no_batches() -> InvalidExperimentException:
    return InvalidExperimentException("The training data loader yields no batch.")


class _PureOrder:
    """For PyTorch's own samplers: each pass is a function of the seed and the epoch alone."""

    resumes_by: str | None = None

    def __init__(self, sampler: Any, batching: torch_data.BatchSampler | None, seed: int) -> None:
        self._sampler = sampler
        self._batching = batching
        self._length = len(sampler if batching is None else batching)
        self._seed = seed

    def passes(self, start: int, state: Any) -> Iterator[Iterator[Any]]:
        first_epoch, skipped = divmod(start, self._length)
        for epoch in itertools.count(first_epoch):
            yield self._one_pass(epoch, skipped if epoch == first_epoch else 0)

    def state(self, number: int) -> None:
        return None

    def _one_pass(self, epoch: int, skipped: int) -> Iterator[Any]:
        indices = self._indices(epoch)
        if self._batching is None:
            yield from indices[skipped:]
            return
        size = self._batching.batch_size
        end = len(indices) - (len(indices) % size if self._batching.drop_last else 0)
        if not end:
            raise no_batches()
        for start in range(skipped * size, end, size):
            yield list(indices[start : start + size])

    def _indices(self, epoch: int) -> Sequence[Any]:
        sampler = self._sampler
        if isinstance(sampler, torch_data.SequentialSampler):
            return range(len(sampler))
        if isinstance(sampler, torch_data.DistributedSampler):
            sampler.set_epoch(epoch)
        return list(_seeded(sampler, _rng.derive(self._seed, epoch)))


class _OpaqueOrder:
    """For any other sampler, which may keep state and draw from the global generators.

    Its `state_dict`, if it has one, is taken as each pass begins, since workers read ahead of
    training. The indices since then, or since the very start, are drawn again and dropped.
    """

    def __init__(self, loader: TorchLoader, seed: int, consumed: Callable[[], int]) -> None:
        self._chain = list(sampler_chain(loader))
        self._stateful = next((s for s in self._chain if has_state(s)), None)
        self._seed = seed
        self._consumed = consumed
        self._marks: collections.deque[dict[str, Any]] = collections.deque()
        self.resumes_by: str | None = (
            "replaying its sampler, which loads no data"
            if self._stateful is None
            else "its sampler's state_dict"
        )

    def passes(self, start: int, state: Any) -> Iterator[Iterator[Any]]:
        if state is not None and self._stateful is not None and state["number"] <= start:
            self._stateful.load_state_dict(state["sampler"])
        else:
            state = {"epoch": 0, "number": 0}
        self._number = state["number"]
        for epoch in itertools.count(state["epoch"]):
            yield self._one_pass(epoch, start)

    def state(self, number: int) -> Any:
        return next((mark for mark in reversed(self._marks) if mark["number"] <= number), None)

    def _one_pass(self, epoch: int, start: int) -> Iterator[Any]:
        first = self._number
        if self._stateful is not None:
            saved = copy.deepcopy(self._stateful.state_dict())
            self._marks.append({"epoch": epoch, "number": first, "sampler": saved})
            while len(self._marks) > 1 and self._marks[1]["number"] <= self._consumed():
                self._marks.popleft()
        for sampler in self._chain:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        # A sampler that was loaded with the end of a pass first has that, empty, to finish.
        for _ in range(2):
            for indices in _rng.isolated_pass(self._chain[0], self._seed, first):
                self._number += 1
                if self._number > start:
                    yield indices
            if self._number > first:
                return
        raise no_batches()


def has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
