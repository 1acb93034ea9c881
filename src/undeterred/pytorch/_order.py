"""The order in which a map-style dataset is read, from any batch number onwards.

Batches are numbered through all passes and ranks. Each pass follows its sampler as that is when
the pass begins, as in a hand-written loop.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.utils.data as torch_data

from undeterred.errors import InvalidExperimentException
from undeterred.pytorch import _rng
from undeterred.pytorch._data import TorchLoader, index_sampler, length_of, sampler_chain
from undeterred.pytorch._data_state import DataState, Steering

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
_END = object()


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


@dataclass(frozen=True, eq=False)
class StockPass:
    """A copy of one of PyTorch's own samplers, whose pass follows from a seed alone.

    Checkpoints store these.
    """

    sampler: Any
    batch_size: int | None
    drop_last: bool

    @classmethod
    def of(cls, loader: TorchLoader) -> "StockPass | None":
        outer = index_sampler(loader)
        if loader.batch_sampler is None and type(outer) in _KNOWN_SAMPLERS:
            return cls(_detached(outer), None, False)
        if type(outer) is torch_data.BatchSampler and type(outer.sampler) in _KNOWN_SAMPLERS:
            return cls(_detached(outer.sampler), outer.batch_size, outer.drop_last)
        return None

    def __len__(self) -> int:
        count, size = len(self.sampler), self.batch_size or 1
        return count // size if self.drop_last else -(-count // size)

    def is_like(self, other: "StockPass | None") -> bool:
        return other is not None and _equal(vars(self), vars(other))

    def batches(self, seed: int, epoch: int, skipped: int = 0) -> Iterator[Any]:
        sampler = self.sampler
        if isinstance(sampler, torch_data.DistributedSampler):
            sampler = copy.copy(sampler)
            sampler.set_epoch(epoch)
        indices: Sequence[Any] = sampler
        if not isinstance(sampler, range):
            indices = list(_seeded(sampler, _rng.derive(seed, epoch)))
        if (size := self.batch_size) is None:
            return iter(indices[skipped:])
        starts = range(skipped * size, len(self) * size, size)
        return (list(indices[start : start + size]) for start in starts)


def _detached(sampler: Any) -> Any:
    """A copy that later changes do not reach, and that holds no dataset."""
    if isinstance(sampler, torch_data.SequentialSampler):
        return range(len(sampler))
    own = copy.copy(sampler)
    for name, value in getattr(own, "__dict__", {}).items():
        if name in ("data_source", "dataset"):
            vars(own)[name] = range(len(value))
        elif name in ("generator", "epoch"):
            vars(own)[name] = None
        else:
            vars(own)[name] = value.detach().clone() if torch.is_tensor(value) else copy.copy(value)
    return own


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch_data.Sampler):
        return _equal(vars(one), vars(other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    if isinstance(one, torch.Tensor | np.ndarray):
        return one.shape == other.shape and bool((one == other).all())
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # A list of arrays, which is then saved.
        return False


class Order:
    """An endless iterator of batches' indices.

    A resume finds its place from the order's origin, which is the start of a pass. For a stock
    sampler that takes no time. Any other may keep state and draw from the global generators, so
    it is put back as it was at the origin, and the indices since then are drawn again and dropped.
    Make it before any hook has run, as it notes the sampler as it was built.
    """

    def __init__(self, loader: TorchLoader, seed: int, data: DataState) -> None:
        self._loader = loader
        self.seed = seed
        self._data = data
        self._as_built = StockPass.of(loader)
        self._stateful = next(filter(has_state, sampler_chain(loader)), None)
        self._number = self._epoch = 0  # Of the next batch, and of the next pass.
        self._pass: Iterator[Any] = iter(())
        self._expected_end: int | None = 0
        self._ahead: list[Any] = []
        self._origin: dict[str, Any] | None = None
        self._origin_signature: Any = None
        self._is_replaying = False
        self._steering = Steering([*sampler_chain(loader), loader.dataset])
        self.resumes_by: str | None = None
        if self._as_built is None:
            by_replay = "replaying its sampler, which loads no data"
            self.resumes_by = by_replay if self._stateful is None else "its sampler's state_dict"

    def __next__(self) -> Any:
        indices = self._ahead.pop() if self._ahead else next(self._pass, _END)
        if indices is _END:
            self._begin_pass()
            if (indices := next(self._pass, _END)) is _END:
                raise no_batches()
        self._number += 1
        return indices

    @property
    def should_be_between_passes(self) -> bool:
        """Going by the sampler's length, which need not be right."""
        return self._number == self._expected_end

    def is_between_passes(self) -> bool:
        """This asks the sampler for more, which runs whatever follows its last `yield`."""
        if not self._ahead:
            self._ahead.append(next(self._pass, _END))
        return self._ahead[0] is _END

    def abandon_pass(self) -> None:
        self._ahead = [_END]

    def state(self) -> dict[str, Any]:
        origin = self._origin
        if origin and (stock := origin.get("stock")) is not None and stock.is_like(self._as_built):
            origin = {**origin, "stock": None}  # A resume has the same, or a fork its new one.
        ahead = [[] if indices is _END else [indices] for indices in self._ahead]
        return {
            "origin": origin and {**origin, "steering": dict(self._steering.log)},
            "ahead": ahead,
        }

    def resume(self, number: int, origin: Any, ahead: Sequence[list[Any]] = ()) -> None:
        """Go to a batch's number. With no origin, the data is taken never to have changed."""
        if origin is None or origin["number"] > number:
            epoch = number // len(self._as_built) if self._as_built is not None else 0
            origin = {"epoch": epoch, "number": epoch * len(self._as_built or ())}
        self._epoch, self._number = origin["epoch"], origin["number"]
        if (stock := origin.get("stock") or self._as_built) is not None and "mark" not in origin:
            self._begin_stock_pass(stock, number - self._number)
            self._number = number
        else:
            self._data.rewind(origin.get("mark"))
            if self._stateful is not None and "sampler" in origin:
                self._stateful.load_state_dict(copy.deepcopy(origin["sampler"]))
            if "mark" in origin:
                self._origin, self._is_replaying = origin, True
                self._steering.log = dict(origin["steering"])
                self._origin_signature = self._data.signature(with_draws=True)
            for _ in range(number - self._number):
                next(self)
            self._is_replaying = False
        for saved in ahead:
            self.is_between_passes()
            self._ahead = saved[:] or [_END]

    def _begin_pass(self) -> None:
        stock = StockPass.of(self._loader)
        if stock is None and not self._is_replaying:
            self._move_origin()
        for sampler in sampler_chain(self._loader):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._epoch)
        if stock is not None:
            self._begin_stock_pass(stock, 0)
            return
        length = length_of(index_sampler(self._loader))
        self._expected_end = None if length is None else self._number + length
        self._pass = self._own_pass(self._number)
        self._epoch += 1

    def _begin_stock_pass(self, stock: StockPass, skipped: int) -> None:
        self._origin = {"epoch": self._epoch, "number": self._number, "stock": stock}
        self._origin_signature = None
        self._expected_end = self._number + len(stock)
        self._pass = stock.batches(self.seed, self._epoch, skipped) if len(stock) else iter(())
        self._epoch += 1

    def _own_pass(self, first: int) -> Iterator[Any]:
        # A sampler that was loaded with the end of a pass first has that, empty, to finish.
        for _ in range(2):
            batches = _rng.isolated_pass(index_sampler(self._loader), self.seed, first)
            if (indices := next(batches, _END)) is not _END:
                for number, own in enumerate(itertools.chain([indices], batches), first + 1):
                    self._steering.after_item()
                    yield own
                    self._steering.before_item(number, is_replaying=self._is_replaying)
                return

    def _move_origin(self) -> None:
        """Unless the sampler may have state that cannot be seen, which only a replay gives back."""
        signature = self._data.signature(with_draws=True)
        is_first = self._origin_signature is None
        is_free = is_first or self._stateful is not None or self._data.reads_models
        if not is_free and signature == self._origin_signature:
            return
        mark = self._data.mark()
        if is_free or self._data.is_whole(mark):
            self._origin = {"epoch": self._epoch, "number": self._number, "mark": mark}
            self._origin_signature, self._steering.log = signature, {}
            if self._stateful is not None:
                self._origin["sampler"] = copy.deepcopy(self._stateful.state_dict())


def has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
