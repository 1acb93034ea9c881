"""Samplers that repeat, shard, skip and shuffle, for trials that arrange their own data.

Each wraps a sampler, and its `BatchSampler` twin does the same to whole batches.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Sampler

__all__ = [
    "DistributedBatchSampler",
    "DistributedSampler",
    "RepeatBatchSampler",
    "RepeatSampler",
    "ReproducibleShuffleBatchSampler",
    "ReproducibleShuffleSampler",
    "SkipBatchSampler",
    "SkipSampler",
]


class _Wrapper(Sampler[Any]):
    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def __len__(self) -> int:
        return len(self.sampler)


class RepeatSampler(_Wrapper):
    """Passes over a `sampler` for ever. Its length stays that of one pass."""

    def __iter__(self) -> Iterator[Any]:
        while True:
            items = iter(self.sampler)
            try:
                yield next(items)
            except StopIteration:
                raise ValueError("An empty sampler cannot be repeated.") from None
            yield from items


class DistributedSampler(_Wrapper):
    """Keeps the items of a `sampler` whose position is `rank` modulo `num_workers`.

    Nothing is padded, so nothing is doubled.
    """

    def __init__(self, sampler: Any, num_workers: int, rank: int) -> None:
        if not 0 <= rank < num_workers:
            raise ValueError(f"rank must be from 0 to {num_workers - 1}, not {rank}.")
        super().__init__(sampler)
        self.num_workers, self.rank = num_workers, rank

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.rank, None, self.num_workers)

    def __len__(self) -> int:
        return len(range(self.rank, len(self.sampler), self.num_workers))


class SkipSampler(_Wrapper):
    """Drops the first `skip` items of each pass over a `sampler`. Its length is unchanged.

    Apply it after repeating.
    """

    def __init__(self, sampler: Any, skip: int) -> None:
        super().__init__(sampler)
        self.skip = skip

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.sampler, self.skip, None)


class ReproducibleShuffleSampler(_Wrapper):
    """Shuffles each pass over a `sampler` anew, in a sequence of orders that `seed` fixes."""

    def __init__(self, sampler: Any, seed: int) -> None:
        super().__init__(sampler)
        self._random = np.random.RandomState(seed)

    def __iter__(self) -> Iterator[Any]:
        items = list(self.sampler)
        return (items[index] for index in self._random.permutation(len(items)))


class RepeatBatchSampler(RepeatSampler):
    """A `RepeatSampler` over the batches of a `batch_sampler`."""

    def __init__(self, batch_sampler: Any) -> None:
        super().__init__(batch_sampler)


class DistributedBatchSampler(DistributedSampler):
    """A `DistributedSampler` over the batches of a `batch_sampler`."""

    def __init__(self, batch_sampler: Any, num_workers: int, rank: int) -> None:
        super().__init__(batch_sampler, num_workers, rank)


class SkipBatchSampler(SkipSampler):
    """A `SkipSampler` over the batches of a `batch_sampler`."""

    def __init__(self, batch_sampler: Any, skip: int) -> None:
        super().__init__(batch_sampler, skip)


class ReproducibleShuffleBatchSampler(ReproducibleShuffleSampler):
    """A `ReproducibleShuffleSampler` over the batches of a `batch_sampler`."""

    def __init__(self, batch_sampler: Any, seed: int) -> None:
        super().__init__(batch_sampler, seed)
