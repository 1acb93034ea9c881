"""Find the index lists through which a loader picks its samples, and where they lead."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.utils.data as torch_data
from numpy.typing import NDArray

from undeterred.pytorch._data import sampler_chain
from undeterred.pytorch._order import FIXED_SAMPLERS

_Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Selection:
    """An attribute that holds indices, such as a `Subset`'s."""

    holder: Any
    attribute: str

    def read(self) -> _Indices:
        return np.asarray(_listed(getattr(self.holder, self.attribute)), np.int64)

    def holds_indices(self) -> bool:
        value = getattr(self.holder, self.attribute, None)
        if not isinstance(value, (*FIXED_SAMPLERS, torch.Tensor)) or getattr(value, "ndim", 1) != 1:
            return False
        return not len(value) or hasattr(value[0], "__index__")

    def overwrite(self, indices: list[int]) -> None:
        """Set the indices, in place where possible, so that the user's own reference follows."""
        held = getattr(self.holder, self.attribute)
        if isinstance(held, list):
            held[:] = indices
        elif isinstance(held, torch.Tensor) and len(held) == len(indices):
            held.copy_(torch.tensor(indices))
        elif isinstance(held, np.ndarray) and len(held) == len(indices) and held.flags.writeable:
            held[:] = indices
        else:
            setattr(self.holder, self.attribute, list(indices))


class LoaderView:
    """Finds the index lists by which a loader selects its samples.

    `roots` are the datasets that a loader's samples come from, once `ids` has been called.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._dataset = getattr(loader, "dataset", None)
        self._sampled = next(filter(Selection.holds_indices, _sampler_candidates(loader)), None)
        self.selections = [*filter(None, [self._sampled]), *_selections_in(self._dataset, set())]
        self.roots: list[Any] = []

    @property
    def dataset(self) -> Any:
        """The loader's dataset, if it is one that can be indexed."""
        dataset = self._dataset
        is_iterable = isinstance(dataset, torch_data.IterableDataset)
        return dataset if isinstance(dataset, Sized) and not is_iterable else None

    def ids(self) -> list[int]:
        """The samples' indices in the root dataset. Several roots count as if joined in order."""
        wanted = self._sampled.read() if self._sampled else np.arange(len(self.dataset))
        ids: list[int] = self._resolve(self.dataset, wanted).tolist()
        return ids

    def selected(self) -> tuple[Any, Any]:
        """The dataset of any kind, and the indices that the sampler picks, if it picks some."""
        dataset = self._loader if self._dataset is None else self._dataset
        return dataset, self._sampled.read() if self._sampled else None

    def remeasure(self) -> None:
        """Update the lengths that PyTorch measures only once, after selections have changed."""
        _remeasure(self._dataset, set())
        for s in sampler_chain(self._loader):
            if type(s) is torch_data.DistributedSampler:
                fresh = type(s)(s.dataset, s.num_replicas, s.rank, s.shuffle, s.seed, s.drop_last)
                vars(s).update(vars(fresh))

    def _resolve(self, dataset: Any, wanted: _Indices) -> _Indices:
        if _is_subset(dataset):
            return self._resolve(dataset.dataset, Selection(dataset, "indices").read()[wanted])
        inner = [part for part in _parts(dataset) if any(_selections_in(part, {id(dataset)}))]
        if inner and isinstance(dataset, torch_data.ConcatDataset):
            ids, start = wanted.copy(), 0
            for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
                inside = (start <= wanted) & (wanted < end)
                ids[inside] = self._resolve(part, wanted[inside] - start)
                start = end
            return ids
        # A wrapper of the user's own, such as one that adds a transform to a subset.
        if len(alike := [part for part in inner if len(part) == len(dataset)]) == 1:
            return self._resolve(alike[0], wanted)
        return self._offset_of(dataset) + np.where(wanted < 0, wanted + len(dataset), wanted)

    def _offset_of(self, root: Any) -> int:
        offset = 0
        for known in self.roots:
            if known is root:
                return offset
            offset += len(known)
        self.roots.append(root)
        return offset


def _listed(indices: Any) -> Any:
    return indices.tolist() if hasattr(indices, "tolist") else [int(index) for index in indices]


def _sampler_candidates(loader: Any) -> Iterator[Selection]:
    for sampler in sampler_chain(loader):
        yield Selection(sampler, "indices")
        yield Selection(sampler, "sampler")


def _is_subset(dataset: Any) -> bool:
    """Recognise a `Subset`, or a user's class with the same two attributes or properties."""
    return (
        isinstance(getattr(dataset, "dataset", None), Sized)
        and Selection(dataset, "indices").holds_indices()
        and isinstance(dataset, Sized)
        and len(dataset.indices) == len(dataset)  # type: ignore[attr-defined]
    )


def _parts(dataset: Any) -> list[Any]:
    if isinstance(dataset, torch_data.ConcatDataset):
        return list(dataset.datasets)
    if _is_subset(dataset):
        return [dataset.dataset]
    held = getattr(dataset, "__dict__", {}).values()
    return [
        part for part in held if isinstance(part, torch_data.Dataset) and isinstance(part, Sized)
    ]


def _remeasure(dataset: Any, seen: set[int]) -> None:
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    for part in _parts(dataset):
        _remeasure(part, seen)
    if isinstance(dataset, torch_data.ConcatDataset):
        dataset.cumulative_sizes = dataset.cumsum(dataset.datasets)


def _selections_in(dataset: Any, seen: set[int]) -> Iterator[Selection]:
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    if _is_subset(dataset):
        yield Selection(dataset, "indices")
    for part in _parts(dataset):
        yield from _selections_in(part, seen)
