"""Which of a loader's batches are this rank's."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.utils.data as torch_data

from undeterred import core
from undeterred.pytorch._data import has_distributed_sampler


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
