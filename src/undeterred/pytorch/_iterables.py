"""Train on an iterable dataset, or on a loader that does more than look up indices."""

import copy
import itertools
import logging
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.utils.data as torch_data

from undeterred import core
from undeterred.pytorch import _rng
from undeterred.pytorch._batches import map_leaves
from undeterred.pytorch._data import Share, length_of, sampler_chain
from undeterred.pytorch._data_state import (
    DATASET,
    LOADER,
    SAMPLER,
    ChangeDetector,
    DataState,
    Steering,
)
from undeterred.pytorch._host_buffers import tensors_in
from undeterred.pytorch._order import has_state, no_batches
from undeterred.pytorch._placement import Placement

logger = logging.getLogger("undeterred.pytorch")

_END = object()


class IterableStream:
    """The training batches of a loader that can only be iterated.

    A pass ends for every rank as soon as one has no batch left, so that none waits for another and
    none gets ahead into the next pass.

    A source with a `state_dict` that can be trusted resumes from that. Any other is put back as it
    was at the origin, which is the start of a pass, and replayed from there.
    """

    def __init__(
        self,
        loader: Any,
        seed: int,
        share: Share,
        ranks: core.DistributedContext,
        placement: Placement,
        data: DataState,
        *,
        user_skips: bool,
    ) -> None:
        self._loader = loader
        self._reader = _Reader(loader)
        self._seed = seed
        self._share = share
        self._ranks = ranks
        self._placement = placement
        self._data = data
        self._user_skips = user_skips
        self._dataset = getattr(loader, "dataset", loader)
        self._has_workers = bool(getattr(loader, "num_workers", 0))
        self._persists = bool(getattr(loader, "persistent_workers", False))
        # A dataset's state changes in the workers' copies of it, out of reach.
        holders = [loader] if self._has_workers else [loader, self._dataset]
        is_trusted = not any(map(_forgets_its_buffer, data.objects))
        self._stateful = next(filter(has_state, holders), None) if is_trusted else None
        self._passes_stand_alone = hasattr(self._dataset, "set_epoch") or (
            self._has_workers
            and isinstance(self._dataset, torch_data.IterableDataset)
            and not self._persists
        )
        self._step = self._epoch = self._first_step = 0
        self._epoch_end = sys.maxsize
        self._pass: Iterator[Any] | None = None
        self._ahead: list[Any] = []
        # "marks" holds the data's state by step: at the origin, and after each change since.
        self._origin: dict[str, Any] = {"epoch": 0, "first_step": 0, "marks": {}}
        self._origin_signature: Any = None
        self._steering = Steering(
            data.objects if self._is_replayed and not self._has_workers else ()
        )
        self._to_load: Any = None
        self._first_batch: list[Any] = []
        self._is_replaying = self._told_of_leftovers = False
        self.batches = self._batches()
        self.replayed: tuple[str, ...] = (DATASET, SAMPLER, LOADER)
        self.change = ChangeDetector(data.signature)
        self.resumes_by: str | None = (
            "the trial's own skipping"
            if user_skips
            else "its state_dict"
            if self._stateful is not None
            else "replaying the current pass"
            if self._passes_stand_alone
            else "replaying it from the start; give it a state_dict or set_epoch to avoid that"
        )

    def begin_epoch(self, step: int, end: int, is_changed: bool) -> None:
        self._epoch_end = end
        if is_changed and self._is_replayed and not self._has_workers:
            self._origin["marks"][self._step] = self._data.mark()

    def end_epoch(self) -> None:
        """Let a pass that should be over run to its end, before a hook prepares the next."""
        length = length_of(self._loader) if self._is_replayed and not self._has_workers else None
        if length is not None and self._step - self._first_step == length // self._share.stride:
            self._look_ahead()

    def state(self, step: int) -> Any:
        if self._to_load is not None:
            return self._to_load
        if self._stateful is None:
            logs = {"marks": dict(self._origin["marks"]), "steering": dict(self._steering.log)}
            return {**self._origin, **logs, "has_looked_ahead": bool(self._ahead)}
        return {
            "epoch": self._epoch,
            "first_step": self._first_step,
            "source": copy.deepcopy(self._stateful.state_dict()),
            "has_run_out": self._reader.has_run_out,
        }

    def resume(self, step: int, epoch_end: int, seed: int, state: Any) -> None:
        self._epoch_end, self._seed = epoch_end, seed
        if self._user_skips or not step:
            return
        if state and ("marks" in state or self._stateful is not None or self._passes_stand_alone):
            self._epoch, self._first_step = state["epoch"], state["first_step"]
            self._step = self._first_step
        if state and self._stateful is not None and "source" in state:
            self._step, self._to_load = step, state  # After the found state, which it overrules.
            return
        marks = dict((state or {}).get("marks", {}))
        self._origin = {"epoch": self._epoch, "first_step": self._first_step, "marks": marks}
        self._is_replaying, self._steering.log = (
            bool(marks),
            dict((state or {}).get("steering", {})),
        )
        self._epoch_end = sys.maxsize
        while self._step < step:
            self._data.rewind(marks.get(self._step))
            next(self.batches)
        self._is_replaying, self._epoch_end = False, epoch_end
        if state and state.get("has_looked_ahead"):
            self._look_ahead()

    def sample(self) -> Any:
        return self._first_batch

    def load_sample(self, sample: Any) -> Any:
        return next(self._placement.place(copy.deepcopy(sample), read_ahead=False))

    def close(self) -> None:
        self.batches, self._pass, self._reader = iter(()), None, _Reader(())

    @property
    def _is_replayed(self) -> bool:
        return self._stateful is None and not self._user_skips

    def _batches(self) -> Iterator[Any]:
        if self._to_load is not None:
            self._load_source()
        while True:
            if self._pass is None:
                self._begin_pass()
            assert self._pass is not None
            while self._everyone_has(batch := (self._ahead or [next(self._pass, _END)]).pop()):
                if self._step == 0:
                    self._warn_unless_sharded(batch)
                self._step += 1
                if self._step == self._epoch_end and self._is_replayed and not self._has_workers:
                    self.change.start()
                self._steering.after_item()
                yield batch
                self._steering.before_item(self._step, is_replaying=self._is_replaying)
            if self._step == self._first_step:
                raise no_batches()
            self._epoch, self._first_step, self._pass = self._epoch + 1, self._step, None

    def _look_ahead(self) -> None:
        if self._pass is not None and not self._ahead:
            self._ahead.append(next(self._pass, _END))

    def _begin_pass(self) -> None:
        self._set_epoch()
        signature = self._data.signature(with_draws=not self._persists)
        has_changed = signature != self._origin_signature
        if self._persists and has_changed:
            self._loader._iterator = None  # Or the workers would keep the dataset as it was.  # noqa: SLF001
        if self._is_replayed and not self._is_replaying:
            self._move_origin(has_changed)
        self._origin_signature = signature
        self._pass = self._dealt(self._one_pass())

    def _move_origin(self, has_changed: bool) -> None:
        """Unless the source may have state that cannot be seen, which only a replay gives back."""
        is_free = self._passes_stand_alone or self._data.reads_models or not self._origin["marks"]
        if is_free or has_changed:
            mark = self._data.mark()
            if is_free or self._data.is_whole(mark):
                self._origin = {"epoch": self._epoch, "first_step": self._step, "marks": {}}
                self._steering.log = {}
            self._origin["marks"][self._step] = mark

    def _load_source(self) -> None:
        assert self._stateful is not None
        state, self._to_load = self._to_load, None
        self._set_epoch()
        self._stateful.load_state_dict(copy.deepcopy(state["source"]))
        self._pass = iter(()) if state.get("has_run_out") else self._dealt(self._one_pass())
        # A source that ran out has either an empty rest to finish, or has rewound itself.
        if state.get("has_run_out") and next(self._one_pass(), _END) is not _END:
            self._stateful.load_state_dict(state["source"])

    def _set_epoch(self) -> None:
        for holder in (self._dataset, *sampler_chain(self._loader)):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self._epoch)
        if isinstance(generator := getattr(self._loader, "generator", None), torch.Generator):
            generator.manual_seed(_rng.derive(self._seed, self._epoch))

    def _one_pass(self) -> Iterator[Any]:
        items = _rng.isolated_pass(self._reader, self._seed, self._step * self._share.stride)
        return items if self._first_batch else self._watching_first(items)

    def _watching_first(self, items: Iterator[Any]) -> Iterator[Any]:
        with self._data.first_call(may_cache=False):
            first = list(itertools.islice(items, 1))
        self._first_batch = self._first_batch or map_leaves(_copied, first)
        yield from itertools.chain(first, items)

    def _dealt(self, items: Iterator[Any]) -> Iterator[Any]:
        """Whole rounds, so that every rank's copy of the loader stands at the same place."""
        rounds = zip(*[items] * self._share.stride, strict=False)
        own = (dealt[self._share.offset] for dealt in rounds)
        return self._placement.place(own, read_ahead=self._has_workers and self._stateful is None)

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


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _forgets_its_buffer(source: Any) -> bool:
    """Whether this is a shuffled Hugging Face stream, whose state_dict leaves out the rows that
    wait in its buffer."""
    if not type(source).__module__.startswith("datasets."):
        return False
    stages = [getattr(source, "_ex_iterable", None)]
    for stage in stages:
        stages += filter(None, [getattr(stage, "ex_iterable", None)])
        stages += getattr(stage, "ex_iterables", ())
    return any("BufferShuffled" in type(stage).__name__ for stage in stages)


class _Reader:
    """Iterates a loader, and keeps sight of the iterator."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._iterator: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        self._iterator = iter(self._loader)
        return self._iterator

    @property
    def has_run_out(self) -> bool:
        """A `DataLoader` meets its dataset's end while it fills a short last batch."""
        fetcher = getattr(self._iterator, "_dataset_fetcher", None)
        return bool(getattr(fetcher, "ended", False))
