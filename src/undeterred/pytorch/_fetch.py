"""Turn indices into batches on the device, by the quickest way that gives the same batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.data as torch_data

from undeterred.pytorch import _rng
from undeterred.pytorch._batches import map_leaves, mover
from undeterred.pytorch._data import TorchLoader, with_order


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

    def _sent_to_gpu(
        self, batches: Iterable[Any], move: Callable[[Any], Any], read_ahead: bool
    ) -> Iterator[Any]:
        """From pinned memory and on a stream of its own, so a copy waits for no computation."""
        copying = torch.cuda.Stream(self._device)

        def send(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or not leaf.is_cpu or leaf.is_sparse:
                return leaf
            with torch.cuda.stream(copying):
                return move(leaf.pin_memory())

        def receive(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda and not leaf.is_sparse:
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


def fetch(
    loader: TorchLoader, order: Iterable[Any], seeds: Iterator[int], placement: Placement
) -> Iterator[Any]:
    """The batch for each entry of `order`. Workers, if any, seed each from `seeds`."""
    if loader.num_workers:
        first = next(seeds)
        in_workers = with_order(
            loader,
            map(_SeededIndices, order, itertools.chain([first], seeds)),
            # Otherwise starting the workers would draw from the training's generator.
            generator=torch.Generator().manual_seed(first),
            pin_memory=loader.pin_memory or placement.is_gpu,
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
