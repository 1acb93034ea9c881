"""One rank's batches: an endless, resumable stream for training, and one pass for validation."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from undeterred import core
from undeterred.pytorch import _rng
from undeterred.pytorch._data import DataLoader, TorchLoader, is_indexed, sampler_chain
from undeterred.pytorch._fetch import fetch
from undeterred.pytorch._iterables import IterableStream
from undeterred.pytorch._order import order_of, validation_order
from undeterred.pytorch._placement import Placement
from undeterred.pytorch._share import Share

_END = object()


class TrainingStream(Protocol):
    resumes_by: str | None

    def batches(self, step: int, state: Any) -> Iterator[Any]:
        """The batches for this step and all after it."""

    def state(self, step: int) -> Any:
        """What `batches` will need in order to start at this step, which is the current one."""


def training_stream(
    loader: Any,
    seed: int,
    share: Share,
    ranks: core.DistributedContext,
    placement: Placement,
    current_step: Callable[[], int],
) -> TrainingStream:
    if is_indexed(loader):
        return _IndexedStream(loader, seed, share, ranks.rank, placement, current_step)
    return IterableStream(loader, seed, share, ranks, placement)


def data_seed(loader: Any, trial_seed: int) -> int:
    """A generator that the user gave the loader or its sampler decides the order."""
    for holder in (loader, *sampler_chain(loader)):
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            return int(generator.initial_seed())
    return trial_seed


class _IndexedStream:
    def __init__(
        self,
        loader: TorchLoader,
        seed: int,
        share: Share,
        rank: int,
        placement: Placement,
        current_step: Callable[[], int],
    ) -> None:
        self._loader = loader
        self._seed = seed
        self._share = share
        self._rank = rank
        self._placement = placement
        self._current_step = current_step
        self._order = order_of(loader, seed, lambda: current_step() * share.stride)
        self.resumes_by = self._order.resumes_by

    def batches(self, step: int, state: Any) -> Iterator[Any]:
        loader, share = self._loader, self._share
        passes = self._order.passes(step * share.stride, state)
        steps = itertools.count(self._current_step())
        seeds = (_rng.derive(self._seed, "batch", self._rank, step) for step in steps)
        # A plain loader starts its workers anew for each pass, so they see the dataset as it is.
        if not loader.num_workers or loader.persistent_workers or isinstance(loader, DataLoader):
            order = share.take(itertools.chain.from_iterable(passes))
            return fetch(loader, order, seeds, self._placement)
        return self._pass_by_pass(passes, seeds)

    def state(self, step: int) -> Any:
        return self._order.state(step * self._share.stride)

    def _pass_by_pass(self, passes: Iterator[Iterator[Any]], seeds: Iterator[int]) -> Iterator[Any]:
        turns = itertools.cycle(range(self._share.stride))
        for one_pass in passes:
            own = (
                i for i, turn in zip(one_pass, turns, strict=False) if turn == self._share.offset
            )
            if (first := next(own, _END)) is not _END:
                yield from fetch(
                    self._loader, itertools.chain([first], own), seeds, self._placement
                )


def validation_batches(
    loader: Any, seed: int, ranks: core.DistributedContext, user_shards: bool, placement: Placement
) -> Iterator[tuple[Any, int | None]]:
    """This rank's batches, each with its number of samples where the sampler tells that."""
    share = Share.of(loader, ranks, user_shards)
    if not is_indexed(loader):
        own = share.take(_rng.isolated_pass(loader, seed, 0))
        return ((batch, None) for batch in placement.place(own, read_ahead=False))
    everything, was_unsharded = validation_order(loader, seed)
    if was_unsharded:
        share = Share(ranks.rank, ranks.size)
    order = list(share.take(everything))
    seeds = (_rng.derive(seed, "validation", n) for n in share.take(itertools.count()))
    batches = fetch(loader, order, seeds, placement) if order else iter(())
    sizes = (None if loader.batch_sampler is None else len(indices) for indices in order)
    return zip(batches, sizes, strict=True)
