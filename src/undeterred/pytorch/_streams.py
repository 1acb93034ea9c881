"""One rank's batches: an endless, resumable stream for training, and one pass for validation."""

import collections
import itertools
import sys
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from undeterred import core
from undeterred.harness.found.state import TRAINING
from undeterred.pytorch import _rng
from undeterred.pytorch._data import (
    DataLoader,
    Share,
    TorchLoader,
    is_indexed,
    length_of,
    sampler_chain,
)
from undeterred.pytorch._data_state import DATASET, LOADER, SAMPLER, ChangeDetector, DataState
from undeterred.pytorch._fetch import Workers, fetch
from undeterred.pytorch._order import Order, validation_order
from undeterred.pytorch._placement import Placement


class TrainingStream(Protocol):
    """One rank's training batches. Nothing is loaded for an epoch before `begin_epoch`."""

    batches: Iterator[Any]
    # How it finds its place again, for the log; None if that is free.
    resumes_by: str | None
    # The roots of the data's state that a resume brings up to date by replaying them.
    replayed: tuple[str, ...]
    # Whether the data was changed since the last batch of an epoch that ended within a pass.
    change: ChangeDetector

    def begin_epoch(self, step: int, end: int, is_changed: bool) -> None:
        """Called after the epoch's start hooks. `is_changed` is what any rank's `change` says."""

    def end_epoch(self) -> None:
        """Called before the epoch's end hooks."""

    def state(self, step: int) -> Any:
        """What `resume` will need in order to start at this step, which is the current one."""

    def resume(self, step: int, epoch_end: int, seed: int, state: Any) -> None:
        """Go to a step. `epoch_end` is that of the epoch which the step before it was in."""

    def sample(self) -> Any:
        """What gives the first batch again, once that has been loaded."""

    def load_sample(self, sample: Any) -> Any: ...

    def close(self) -> None:
        """Loader workers exit once nothing refers to their iterator."""


def data_seed(loader: Any, trial_seed: int) -> int:
    """Return the seed of the data's order. A generator of the loader or its sampler decides it."""
    for holder in (loader, *sampler_chain(loader)):
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            return int(generator.initial_seed())
    return trial_seed


class IndexedStream:
    """The training batches of a loader that looks samples up by index.

    Batches are loaded in runs. A run ends with its epoch, so none is read ahead of the hooks that
    begin the next. Where epochs have no known length, it ends with its pass.
    """

    def __init__(
        self,
        loader: TorchLoader,
        seed: int,
        share: Share,
        rank: int,
        placement: Placement,
        data: DataState,
        *,
        user_skips: bool,
    ) -> None:
        self._loader = loader
        self._seed = seed
        self._share = share
        self._rank = rank
        self._placement = placement
        self._data = data
        self._user_skips = user_skips
        self._order = Order(loader, seed, data)
        self._has_length = length_of(loader) is not None
        # The step that indices are next drawn for, and the one at which the epoch ends.
        self._drawn = self._end = 0
        ahead = loader.num_workers * (loader.prefetch_factor or 0) + 1
        self._recent: collections.deque[Any] = collections.deque(maxlen=ahead)
        self._first_indices: list[Any] = []
        self._has_loaded = False
        self._workers: Workers | None = None
        # The step and the data with which the workers were started.
        self._fork: dict[str, Any] | None = None
        self._fork_signature: Any = None
        self._resumed_run: Iterator[Any] = iter(())
        self.batches: Iterator[Any] = itertools.chain.from_iterable(self._runs())
        self.resumes_by = "the trial's own skipping" if user_skips else self._order.resumes_by
        self.replayed: tuple[str, ...] = (SAMPLER,)
        self.change = ChangeDetector(data.signature)

    def begin_epoch(self, step: int, end: int, is_changed: bool) -> None:
        """Epochs and passes drift apart where the ranks do not divide a pass. The rest of one
        that was drawn before a change is dropped, so that the change governs this epoch."""
        self._end = end
        if is_changed and not self._user_skips:
            self._order.abandon_pass()

    def end_epoch(self) -> None:
        if self._order.should_be_between_passes:
            self._order.is_between_passes()

    def state(self, step: int) -> Any:
        pending = list(self._recent)[len(self._recent) - (self._drawn - step) :]
        return {**self._order.state(), "pending": pending, "fork": self._fork}

    def resume(self, step: int, epoch_end: int, seed: int, state: Any) -> None:
        self._drawn, self._end = step, epoch_end
        self._seed = self._order.seed = seed
        if not self._user_skips:
            state = state if state and "origin" in state else {"origin": state}
            pending, fork, origin = state.get("pending", []), state.get("fork"), state["origin"]
            self._recent.extend(pending)
            self._drawn += len(pending)
            # Each goes back to its own mark, and the earlier mark must come first.
            forks = bool(pending) and fork is not None and bool(self._loader.num_workers)
            forks_first = forks and (not origin or fork["number"] <= origin["number"])
            if forks_first:
                self._fork_again(step, fork, pending)
            self._order.resume(self._drawn * self._share.stride, origin, state.get("ahead", ()))
            if forks and not forks_first:
                self._fork_again(step, fork, pending)
            elif pending and not forks:
                self._resumed_run = self._run(step, pending)

    def sample(self) -> Any:
        return self._first_indices

    def load_sample(self, sample: Any) -> Any:
        if self._loader.num_workers:  # Here it would change a dataset that loading never has.
            workers = Workers(self._loader, self._seed, self._placement)
            return next(workers.fetch(sample, itertools.repeat(self._seed)))
        self._has_loaded = True
        with self._data.first_call(may_cache=True, kind=TRAINING):
            return next(fetch(self._loader, sample, self._placement))

    def close(self) -> None:
        self.batches = self._resumed_run = iter(())
        self._workers = None

    def _fork_again(self, step: int, fork: dict[str, Any], pending: list[Any]) -> None:
        """The workers take only the pending indices now, so the order need not be ready."""
        self._data.rewind(fork["mark"])
        self._resumed_run = self._run(step, pending, fork)

    def _runs(self) -> Iterator[Iterator[Any]]:
        yield self._resumed_run
        self._resumed_run = iter(())
        while True:
            yield self._run(self._drawn, [])

    def _run(self, step: int, pending: list[Any], fork: Any = None) -> Iterator[Any]:
        order = self._indices(pending, self._end)
        if self._loader.num_workers:
            seeds = (_rng.derive(self._seed, "batch", self._rank, n) for n in itertools.count(step))
            batches = self._current_workers(step, fork).fetch(order, seeds)
        else:
            batches = (
                fetch(self._loader, order, self._placement)
                if self._has_loaded
                else self._first_run(order)
            )
        if self._end == sys.maxsize:
            return batches
        return itertools.chain(itertools.islice(batches, self._end - step - 1), self._last(batches))

    def _first_run(self, order: Iterator[Any]) -> Iterator[Any]:
        """The sampler draws outside the watched call, since what it keeps is never a cache."""
        yield self.load_sample([next(order)])
        yield from fetch(self._loader, order, self._placement)

    def _last(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in itertools.islice(batches, 1):
            if not self._order.should_be_between_passes:
                self.change.start()
            yield batch

    def _indices(self, pending: list[Any], end: int) -> Iterator[Any]:
        order, (offset, stride) = self._order, (self._share.offset, self._share.stride)
        yield from pending
        first = self._drawn - len(pending)
        while self._drawn < end:
            if not self._has_length and self._drawn > first and order.is_between_passes():
                return
            # Whole rounds, so that every rank's copy of the sampler stands at the same place.
            own = next(order) if stride == 1 else [next(order) for _ in range(stride)][offset]
            self._drawn += 1
            self._recent.append(own)
            if not self._first_indices:
                self._first_indices = [own]
            yield own

    def _current_workers(self, step: int, fork: Any) -> Workers:
        """A plain loader starts its workers anew for each pass. Others keep theirs, until those
        would miss a change to the dataset."""
        loader = self._loader
        persist = loader.persistent_workers or isinstance(loader, DataLoader)
        signature = self._data.signature(DATASET, LOADER) if persist else None
        if self._workers is None or not persist or signature != self._fork_signature:
            self._fork = fork or {"number": step * self._share.stride, "mark": self._data.mark()}
            self._fork_signature = signature
            first_step = self._fork["number"] // self._share.stride
            seed = _rng.derive(self._seed, "batch", self._rank, first_step)
            self._workers = Workers(loader, seed, self._placement, persistent=persist)
        return self._workers


def validation_batches(
    loader: Any, seed: int, ranks: core.DistributedContext, user_shards: bool, placement: Placement
) -> Iterator[tuple[Any, int | None]]:
    """This rank's batches, each with its number of samples where the sampler tells that."""
    share = Share.of(loader, ranks, user_shards)
    if not is_indexed(loader):
        own = share.take(_rng.isolated_pass(loader, seed, 0))
        return ((batch, None) for batch in placement.place(own, read_ahead=False))
    everything, was_unsharded = validation_order(loader, seed)
    if was_unsharded:
        share = Share(ranks.rank, ranks.size)
    order = list(share.take(everything))
    seeds = (_rng.derive(seed, "validation", n) for n in share.take(itertools.count()))
    if order and loader.num_workers:
        first = _rng.derive(seed, "validation", share.offset)
        batches = Workers(loader, first, placement).fetch(order, seeds)
    else:
        batches = fetch(loader, order, placement)
    sizes = (None if loader.batch_sampler is None else len(indices) for indices in order)
    return zip(batches, sizes, strict=True)
