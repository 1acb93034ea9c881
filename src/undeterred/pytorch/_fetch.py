"""Turn indices into batches on the device, by the quickest way that gives the same batches."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torch.utils.data as torch_data

from undeterred.harness.arrays import is_plain_tensor
from undeterred.harness.found import generators
from undeterred.harness.found.pickling import fingerprint
from undeterred.harness.found.walk import generators_in
from undeterred.pytorch import _rng
from undeterred.pytorch._data import TorchLoader, with_order
from undeterred.pytorch._placement import Placement

_GENERATOR_NAME = re.compile("rng|rand|gen|^_?rs$", re.IGNORECASE)


def fetch(loader: TorchLoader, order: Iterable[Any], placement: Placement) -> Iterator[Any]:
    """The batch for each entry of `order`, loaded in this process."""
    if gather := _whole_batch_indexing(loader):
        batches = map(gather, order)
        return placement.place(batches, read_ahead=True) if placement.is_gpu else batches
    return placement.place(map(_sample_by_sample(loader), order), read_ahead=False)


class Workers:
    """A loader's worker processes. They start with the first `fetch`, and keep the dataset as it
    is then. Unless they are `persistent`, they end with it too."""

    def __init__(
        self, loader: TorchLoader, seed: int, placement: Placement, *, persistent: bool = False
    ) -> None:
        self._order = _Order()
        self._placement = placement
        # The loader's own pinning fails on an expanded tensor, which stacking never gives.
        stacks = loader.collate_fn is torch_data.default_collate
        self._loader = with_order(
            loader,
            self._order,
            # Otherwise starting the workers would draw from the training's generator.
            generator=torch.Generator().manual_seed(seed),
            pin_memory=loader.pin_memory or (placement.is_gpu and stacks),
            persistent_workers=persistent,
            worker_init_fn=_WorkerSeeder(loader),
        )

    def fetch(self, order: Iterable[Any], seeds: Iterator[int]) -> Iterator[Any]:
        """The batch for each entry of `order`, with its draws seeded from `seeds`."""
        self._order.entries = map(_SeededIndices, order, seeds)
        return self._placement.place(iter(self._loader), read_ahead=True)


class _Order:
    entries: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.entries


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
    assert _WorkerSeeder.of_this_worker is not None
    _WorkerSeeder.of_this_worker.seed(indices, seed)
    return indices


class _WorkerSeeder:
    """Runs as a worker starts, after the user's own function, and finds the data's generators."""

    of_this_worker: "_WorkerSeeder | None" = None

    def __init__(self, loader: TorchLoader) -> None:
        self._own_init = loader.worker_init_fn
        self._roots: dict[str, Any] = {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
        self._is_batched = loader.batch_sampler is not None
        self._generators: list[tuple[str, Any]] | None = None

    def __call__(self, worker_id: int) -> None:
        if self._own_init is not None:
            self._own_init(worker_id)
        _WorkerSeeder.of_this_worker = self

    def seed(self, indices: Any, seed: int) -> None:
        if self._generators is None:
            self._make_lazy_generators(next(iter(indices), None) if self._is_batched else indices)
            # Generators in one state, as for images and their masks, are meant to stay in step.
            names: dict[Any, str] = {}
            self._generators = [
                (names.setdefault(fingerprint(generators.state_of(each), {}), path), each)
                for path, each in generators_in(self._roots).items()
                if not _rng.is_global(each)
            ]
        _rng.seed_host(seed)
        for path, generator in self._generators:
            generators.seed(generator, _rng.derive(seed, path))

    def _make_lazy_generators(self, index: Any) -> None:
        """A dataset often makes its generator with its first sample, one for each worker."""
        dataset = part = self._roots["dataset"]
        while (attributes := getattr(part, "__dict__", None)) and index is not None:
            if any(v is None and _GENERATOR_NAME.search(k) for k, v in attributes.items()):
                dataset[index]
                return
            part = attributes.get("dataset")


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
        and all(is_plain_tensor(tensor) and tensor.is_cpu for tensor in dataset.tensors)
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


def _reads_like(dataset: Any, kind: type) -> bool:
    methods = ("__getitem__", "__getitems__")
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) for name in methods
    )
