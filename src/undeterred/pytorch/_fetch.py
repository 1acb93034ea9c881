"""Turn indices into batches on the device, by the quickest way that gives the same batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.data as torch_data

from undeterred.pytorch import _rng
from undeterred.pytorch._data import TorchLoader, with_order
from undeterred.pytorch._placement import Placement


def fetch(
    loader: TorchLoader, order: Iterable[Any], seeds: Iterator[int], placement: Placement
) -> Iterator[Any]:
    """The batch for each entry of `order`. Workers, if any, seed each from `seeds`."""
    if loader.num_workers:
        first = next(seeds)
        # The loader's own pinning fails on an expanded tensor, which stacking never gives.
        stacks = loader.collate_fn is torch_data.default_collate
        in_workers = with_order(
            loader,
            map(_SeededIndices, order, itertools.chain([first], seeds)),
            # Otherwise starting the workers would draw from the training's generator.
            generator=torch.Generator().manual_seed(first),
            pin_memory=loader.pin_memory or (placement.is_gpu and stacks),
        )
        return placement.place(in_workers, read_ahead=True)
    if gather := _whole_batch_indexing(loader):
        batches = map(gather, order)
        return placement.place(batches, read_ahead=True) if placement.is_gpu else batches
    return placement.place(map(_sample_by_sample(loader), order), read_ahead=False)


class _SeededIndices:
    """Arrives in a worker as the bare indices, and seeds that worker's generators on the way.

    So a batch's augmentation does not depend on which worker loads it or what that one loaded
    before, and the dataset, the collate function and `get_worker_info()` stay the user's own.
    """

    def __init__(self, indices: Any, seed: int) -> None:
        self._arguments = (indices, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(indices: Any, seed: int) -> Any:
    _rng.seed_host(seed)
    return indices


def _sample_by_sample(loader: TorchLoader) -> Callable[[Any], Any]:
    dataset, collate = loader.dataset, loader.collate_fn
    if loader.batch_sampler is None:
        return lambda index: collate(dataset[index])
    if get_many := getattr(dataset, "__getitems__", None):
        return lambda indices: collate(get_many(indices))
    return lambda indices: collate([dataset[index] for index in indices])


def _whole_batch_indexing(loader: TorchLoader) -> Callable[[Any], Any] | None:
    """For a `TensorDataset`, or subsets of one: one lookup for each tensor, not for each sample."""
    subsets = []
    dataset: Any = loader.dataset
    while _reads_like(dataset, torch_data.Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    if not (
        _reads_like(dataset, torch_data.TensorDataset)
        and loader.batch_sampler is not None
        and loader.collate_fn is torch_data.default_collate
        and all(_is_plain(tensor) for tensor in dataset.tensors)
    ):
        return None

    def gather(indices: Any) -> list[torch.Tensor]:
        for subset in subsets:
            own = subset.indices
            is_array = isinstance(own, (np.ndarray, torch.Tensor))
            indices = own[indices].tolist() if is_array else [own[index] for index in indices]
        rows = torch.from_numpy(np.asarray(indices, np.int64))
        try:
            return [tensor.index_select(0, rows) for tensor in dataset.tensors]
        except (IndexError, RuntimeError):  # Slower, but it takes negative indices.
            return [tensor[rows] for tensor in dataset.tensors]

    return gather


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided


def _reads_like(dataset: Any, kind: type) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods
    )
