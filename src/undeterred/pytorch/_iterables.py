"""Train on an iterable dataset, or on a loader that does more than look up indices."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.utils.data as torch_data

from undeterred import core
from undeterred.pytorch import _rng
from undeterred.pytorch._data import sampler_chain
from undeterred.pytorch._host_buffers import tensors_in
from undeterred.pytorch._order import has_state, no_batches
from undeterred.pytorch._placement import Placement
from undeterred.pytorch._share import Share

logger = logging.getLogger("undeterred.pytorch")

_END = object()


class IterableStream:
    """A pass ends for every rank as soon as one has no batch left, so that none waits for another
    and none gets ahead into the next pass."""

    def __init__(
        self,
        loader: Any,
        seed: int,
        share: Share,
        ranks: core.DistributedContext,
        placement: Placement,
    ) -> None:
        self._loader = loader
        self._reader = _Reader(loader)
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
        at, is_pass_over = 0, False
        if step and state and (self._stateful is not None or self._passes_stand_alone):
            self._epoch, self._first_step = state["epoch"], state["first_step"]
            at = self._first_step
        self._begin_pass()
        if step and state and self._stateful is not None and "source" in state:
            at, is_pass_over = step, state.get("has_run_out", False)
            self._stateful.load_state_dict(copy.deepcopy(state["source"]))
            # A source that ran out has either an empty rest to finish, or has rewound itself.
            if is_pass_over and next(self._one_pass(step), _END) is not _END:
                self._stateful.load_state_dict(state["source"])
        return itertools.islice(self._passes(at, is_pass_over), step - at, None)

    def state(self, step: int) -> Any:
        state = {"epoch": self._epoch, "first_step": self._first_step}
        if self._stateful is not None:
            state["source"] = copy.deepcopy(self._stateful.state_dict())
            state["has_run_out"] = self._reader.has_run_out
        return state

    def _begin_pass(self) -> None:
        for holder in (self._dataset, *sampler_chain(self._loader)):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self._epoch)
        if isinstance(generator := getattr(self._loader, "generator", None), torch.Generator):
            generator.manual_seed(_rng.derive(self._seed, self._epoch))

    def _one_pass(self, step: int) -> Iterator[Any]:
        return _rng.isolated_pass(self._reader, self._seed, step * self._share.stride)

    def _passes(self, step: int, is_pass_over: bool) -> Iterator[Any]:
        stride = self._share.stride
        items = iter(()) if is_pass_over else self._one_pass(step)
        while True:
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
            items = self._one_pass(step)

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
