"""Determined's data loader, and what can be learnt about any loader by looking at it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch.utils.data as torch_data

from undeterred import core
from undeterred.pytorch import samplers

TorchLoader = torch_data.DataLoader[Any]


class DataLoader(torch_data.DataLoader[Any]):
    """PyTorch's `DataLoader`. A trial repeats, shards and resumes either kind by itself."""

    def get_data_loader(
        self, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
    ) -> TorchLoader:
        """Return a plain loader whose batches are repeated, then sharded, then skipped.

        `repeat`, `skip`, `num_replicas` and `rank` are as in `adapt_batch_sampler`.
        """
        if not is_indexed(self):
            raise ValueError("An iterable dataset has no sampler to repeat, shard or skip with.")
        order = adapt_batch_sampler(index_sampler(self), repeat, skip, num_replicas, rank)
        return with_order(self, order)


def adapt_batch_sampler(
    batch_sampler: Any, repeat: bool = False, skip: int = 0, num_replicas: int = 1, rank: int = 0
) -> Any:
    """Wrap a `batch_sampler` so that it repeats, then shards, then skips.

    Args:
        batch_sampler: Yields the indices of each batch.
        repeat: Whether to start again, for ever, when it runs out.
        skip: How many of this rank's batches to drop at the start.
        num_replicas: How many ranks share the batches.
        rank: The rank whose batches to keep.
    """
    if repeat:
        batch_sampler = samplers.RepeatBatchSampler(batch_sampler)
    if num_replicas > 1:
        batch_sampler = samplers.DistributedBatchSampler(batch_sampler, num_replicas, rank)
    return samplers.SkipBatchSampler(batch_sampler, skip) if skip else batch_sampler


def is_indexed(loader: Any) -> TypeGuard[TorchLoader]:
    """Whether a loader does nothing but look up the indices that its sampler gives."""
    return (
        isinstance(loader, torch_data.DataLoader)
        and not isinstance(loader.dataset, torch_data.IterableDataset)
        and type(loader).__iter__ is torch_data.DataLoader.__iter__
        and type(loader)._get_iterator is torch_data.DataLoader._get_iterator  # noqa: SLF001
    )


def index_sampler(loader: TorchLoader) -> Any:
    """What yields one entry for each batch: a list of indices, or one if batching is off."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def sampler_chain(loader: Any) -> Iterator[Any]:
    """A loader's samplers, from the outermost wrapper inwards."""
    sampler = index_sampler(loader) if isinstance(loader, torch_data.DataLoader) else None
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))


def has_distributed_sampler(loader: Any) -> bool:
    kinds = (samplers.DistributedSampler, torch_data.DistributedSampler)
    return any(isinstance(sampler, kinds) for sampler in sampler_chain(loader))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def with_order(loader: TorchLoader, order: Any, **changes: Any) -> TorchLoader:
    """A loader like this one, that takes its batches' indices from `order`."""
    kept = (
        *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"),
        *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
    )
    settings = {name: getattr(loader, name) for name in kept} | changes
    if loader.batch_sampler is None:
        return torch_data.DataLoader(loader.dataset, batch_size=None, sampler=order, **settings)
    return torch_data.DataLoader(loader.dataset, batch_sampler=order, **settings)


@dataclass(frozen=True)
class Share:
    """One rank's share of a loader: the batches whose number is `offset` modulo `stride`."""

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
