"""Record a trainer's passes over its loaders, so that a restart can repeat them.

A loader that a script built has no position to set. It is read again up to where it was, from the
same state and with the same random numbers.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from undeterred.harness.found.state import Snapshot, StateFinder
from undeterred.harness.torch.fit_state import (
    RandomState,
    capture_random_state,
    is_stock,
    moved_generators,
    restore_random_state,
)
from undeterred.harness.torch.persistent_workers import States, Workers, has_persistent_workers

# Each takes up to 20 kB.
_MOST_RECORDED_FETCHES = 5000


@dataclasses.dataclass
class Pass:
    """One epoch's reading. Checkpoints hold its fields as a dict."""

    epoch: int
    # As it began: the generators, and the found state of the loaders.
    random: RandomState
    found: Any = None
    # False if it took over an iterator that the trainer had made as it started.
    has_own_iterator: bool = True
    fetches: int = 0
    # By fetch, the generators that it drew from and that training had moved since the last.
    draws: dict[int, RandomState] = dataclasses.field(default_factory=dict)
    # The states of persistent workers as it began.
    workers: list[States] | None = None


class Passes:
    """The latest pass over some loaders, and any earlier ones that their workers' state needs."""

    def __init__(self, loaders: list[Any], finder: StateFinder, workers: Workers) -> None:
        self._loaders = loaders
        self._finder = finder
        self._workers = workers
        self.kept: list[Pass] = []
        self._before: RandomState | None = None
        self._as_left: RandomState = {}
        self._first_call = contextlib.ExitStack()
        self._has_fetched = False

    @property
    def persist(self) -> bool:
        """Whether workers live on from one pass to the next."""
        return any(map(has_persistent_workers, self._loaders))

    @property
    def can_repeat(self) -> bool:
        return all(len(each.draws) <= _MOST_RECORDED_FETCHES for each in self.kept)

    def begin(self, epoch: int) -> Pass:
        """Call this before the iterator is made."""
        self._note_workers()
        self._workers.forget(self._loaders)
        begun = Pass(epoch, capture_random_state(of_gpus=False), self._finder.mark())
        self.kept = [*self.kept, begun] if self.persist else [begun]
        self._as_left = {}
        return begun

    def repeat(
        self,
        saved: list[dict[str, Any]],
        found: Snapshot | None,
        start: Callable[[Pass], Iterator[Any]],
        *,
        is_fork: bool,
    ) -> None:
        """Make saved passes again. `start` gives each one's iterator."""
        self.kept = [Pass(**each) for each in saved]
        for each in self.kept:
            if found and each.found:
                self._finder.rewind(each.found, found, is_fork=is_fork)
            self._workers.forget(self._loaders)
            self._workers.give(self._loaders, each.workers or [])
            restore_random_state(each.random)
            batches = start(each)
            for index in range(each.fetches):
                restore_random_state(each.draws.get(index, {}))
                self._watch_first_fetch()
                next(batches, None)
                self._first_call.close()

    def capture(self) -> list[dict[str, Any]]:
        self._note_workers()
        return [vars(each) for each in self.kept]

    def before_fetch(self, *, may_affect_order: bool) -> None:
        self._watch_first_fetch()
        if may_affect_order and self.can_repeat:
            self._before = capture_random_state(of_gpus=False)

    def after_fetch(self, *, affects_order: bool) -> None:
        """Count a fetch, and note what it drew, unless that only went into its own batch."""
        self._first_call.close()
        index = self.kept[-1].fetches
        self.kept[-1].fetches += 1
        before, self._before = self._before, None
        if before is None or not affects_order:
            self._as_left = {}
            return
        after = capture_random_state(of_gpus=False)
        drawn = moved_generators(before, after)
        if needed := moved_generators(self._as_left, {name: before[name] for name in drawn}):
            self.kept[-1].draws[index] = {name: before[name] for name in needed}
        self._as_left |= {name: after[name] for name in drawn}

    def _watch_first_fetch(self) -> None:
        """A data set's caches and the files that it opens are not to be saved."""
        if not self._has_fetched:
            self._has_fetched = True
            self._first_call.enter_context(self._finder.first_call(may_cache=True))

    def _note_workers(self) -> None:
        """Given the workers' states, a restart needs only to start them as the first pass did."""
        if len(self.kept) > 1 and (states := self._workers.states(self._loaders)):
            first, latest = self.kept[0], self.kept[-1]
            first.fetches, first.draws, latest.workers = 1, {}, states
            self.kept = [first, latest]


def draws_its_order_once(loader: Any) -> bool:
    """Whether a loader's whole order is known to be settled by its first batch."""
    data = sys.modules["torch"].utils.data
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    return all(map(_is_all_stock, (loader, loader.sampler, loader.batch_sampler)))


def _is_all_stock(sampler: Any) -> bool:
    if sampler is None:
        return True
    wrapped = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return is_stock(sampler) and all(map(_is_all_stock, wrapped))


class Evaluations:
    """The passes over some validation loaders that their persistent workers' state needs."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._loaders: list[Any] = []
        # For each, the generators as it began, the lengths that it read, and the workers' states.
        self._kept: list[dict[str, Any]] = []

    def begin(self, loaders: list[Any], lengths: Any = None) -> None:
        self._note_workers()
        self._loaders = loaders
        self._workers.forget(loaders)
        self._kept.append({"random": capture_random_state(of_gpus=False), "lengths": lengths})

    def capture(self) -> list[dict[str, Any]]:
        self._note_workers()
        return self._kept

    def repeat(
        self, saved: list[dict[str, Any]], loaders: list[Any], start: Callable[[Any], Iterable[Any]]
    ) -> None:
        """Make those saved passes that this process has not. `start` is given their lengths."""
        for each in saved[len(self._kept) :]:
            self._workers.forget(loaders)
            self._workers.give(loaders, each.get("workers", []))
            restore_random_state(each["random"])
            for _ in start(each["lengths"]):
                pass
        self._kept, self._loaders = saved, loaders

    def _note_workers(self) -> None:
        if len(self._kept) > 1 and (states := self._workers.states(self._loaders)):
            self._kept = [self._kept[0], {**self._kept[-1], "workers": states}]
