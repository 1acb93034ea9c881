"""One rank's batches: an endless, resumable stream for training, and one pass for validation."""

import copy
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.utils.data as torch_data

from undeterred import core
from undeterred.pytorch import _rng
from undeterred.pytorch._data import (
    DataLoader,
    TorchLoader,
    has_distributed_sampler,
    is_indexed,
    sampler_chain,
)
from undeterred.pytorch._fetch import Placement, fetch
from undeterred.pytorch._host_buffers import tensors_in
from undeterred.pytorch._order import has_state, no_batches, order_of, validation_order

logger = logging.getLogger("undeterred.pytorch")

_END = object()


@dataclass(frozen=True)
class Share:
    """This rank takes the batches whose number leaves `offset` when divided by `stride`."""

    offset: int = 0
    stride: int = 1

    @classmethod
    def of(cls, loader: Any, ranks: core.DistributedContext, user_shards: bool) -> "Share":
        is_iterable = isinstance(getattr(loader, "dataset", loader), torch_data.IterableDataset)
        if is_iterable or user_shards or has_distributed_sampler(loader):
            return cls()
        return cls(ranks.rank, ranks.size)

    def take(self, items: Any) -> Iterator[Any]:
        return itertools.islice(items, self.offset, None, self.stride)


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
    return _IterableStream(loader, seed, share, ranks, placement)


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


class _IterableStream:
    """For iterable datasets, and loaders that do more than look up indices.

    A pass ends for every rank as soon as one has no batch left, so that none waits for another
    and none gets ahead into the next pass.
    """

    def __init__(
        self,
        loader: Any,
        seed: int,
        share: Share,
        ranks: core.DistributedContext,
        placement: Placement,
    ) -> None:
        self._loader = loader
        self._seed = seed
        self._share = share
        self._ranks = ranks
        self._placement = placement
        self._dataset = getattr(loader, "dataset", loader)
        self._has_workers = bool(getattr(loader, "num_workers", 0))
        # A dataset's state changes in the workers' copies of it, out of reach.
        holders = [loader] if self._has_workers else [loader, self._dataset]
        self._stateful = next(filter(has_state, holders), None)
        self._passes_stand_alone = hasattr(self._dataset, "set_epoch") or (
            self._has_workers
            and isinstance(self._dataset, torch_data.IterableDataset)
            and not getattr(loader, "persistent_workers", False)
        )
        self._epoch = self._first_step = 0
        self._told_of_leftovers = False
        self.resumes_by: str | None = (
            "its state_dict"
            if self._stateful is not None
            else "replaying the current pass"
            if self._passes_stand_alone
            else "replaying it from the start; give it a state_dict or set_epoch to avoid that"
        )

    def batches(self, step: int, state: Any) -> Iterator[Any]:
        at = 0
        if step and state and (self._stateful is not None or self._passes_stand_alone):
            self._epoch, self._first_step = state["epoch"], state["first_step"]
            at = self._first_step
        self._begin_pass()
        if step and state and self._stateful is not None and "source" in state:
            self._stateful.load_state_dict(state["source"])
            at = step
        return itertools.islice(self._passes(at), step - at, None)

    def state(self, step: int) -> Any:
        state = {"epoch": self._epoch, "first_step": self._first_step}
        if self._stateful is not None:
            state["source"] = copy.deepcopy(self._stateful.state_dict())
        return state

    def _begin_pass(self) -> None:
        for holder in (self._dataset, *sampler_chain(self._loader)):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self._epoch)
        if isinstance(generator := getattr(self._loader, "generator", None), torch.Generator):
            generator.manual_seed(_rng.derive(self._seed, self._epoch))

    def _passes(self, step: int) -> Iterator[Any]:
        stride = self._share.stride
        while True:
            items = _rng.isolated_pass(self._loader, self._seed, step * stride)
            # Whole rounds, so that every rank's copy of the loader stands at the same place.
            own = (dealt[self._share.offset] for dealt in zip(*[items] * stride, strict=False))
            ahead = self._has_workers and self._stateful is None
            batches = self._placement.place(own, read_ahead=ahead)
            while self._everyone_has(batch := next(batches, _END)):
                if step == 0:
                    self._warn_unless_sharded(batch)
                step += 1
                yield batch
            if step == self._first_step:
                raise no_batches()
            self._epoch, self._first_step = self._epoch + 1, step
            self._begin_pass()

    def _warn_unless_sharded(self, batch: Any) -> None:
        if self._share.stride == self._ranks.size:
            return
        tensors = self._ranks.gather([tensor.cpu() for tensor in tensors_in(batch)])
        if tensors and tensors[0] and all(map(torch.equal, tensors[0], tensors[1])):
            logger.warning(
                "Ranks 0 and 1 got the same first batch. An iterable dataset must shard itself, "
                "by context.distributed.rank and .size, or every sample counts once for each rank."
            )

    def _everyone_has(self, batch: Any) -> bool:
        have = self._ranks.allgather(batch is not _END)
        if any(have) and not all(have) and self._ranks.rank == 0 and not self._told_of_leftovers:
            self._told_of_leftovers = True
            logger.warning(
                "Rank %d ran out of training data first, which ends the pass for all. The other "
                "ranks' remaining batches are left out of it.",
                have.index(False),
            )
        return all(have)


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
