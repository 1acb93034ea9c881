"""Record a trainer's passes over its loaders, so that a restart can repeat them.

A loader that a script built has no position to set. It is read again up to where it was, from the
same state and with the same random numbers.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

from undeterred.harness._torch_state import (
    RandomState,
    capture_random_state,
    moved_generators,
    restore_random_state,
)

# Each takes up to 20 kB.
_MOST_RECORDED_FETCHES = 5000
_STOCK_PACKAGES = ("torch", "accelerate", "transformers", "lightning", "pytorch_lightning")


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

    def repeat(self, fetch: Callable[[], object]) -> None:
        for index in range(self.fetches):
            restore_random_state(self.draws.get(index, {}))
            fetch()


class Passes:
    """The latest pass, and those before it if the loaders' workers live through them all."""

    def __init__(self) -> None:
        self.kept: list[Pass] = []
        self._before: RandomState | None = None
        self._as_left: RandomState = {}

    @property
    def can_repeat(self) -> bool:
        return all(len(each.draws) <= _MOST_RECORDED_FETCHES for each in self.kept)

    def begin(self, epoch: int, found: Any, loaders: Iterable[Any]) -> Pass:
        """Call this before the iterator is made."""
        earlier = self.kept if any(map(has_persistent_workers, loaders)) else []
        self.kept = [*earlier, Pass(epoch, capture_random_state(of_gpus=False), found)]
        self._as_left = {}
        return self.kept[-1]

    def before_fetch(self) -> None:
        if self.can_repeat:
            self._before = capture_random_state(of_gpus=False)

    def after_fetch(self, *, affects_order: bool) -> None:
        """Count a fetch, and note what it drew, unless that only went into its own batch."""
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

    def state_dict(self) -> list[dict[str, Any]]:
        return [vars(each) for each in self.kept]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self.kept = [Pass(**each) for each in state]


def has_persistent_workers(loader: Any) -> bool:
    """Such workers' generators run on from one epoch to the next."""
    return bool(getattr(loader, "persistent_workers", False))


def draws_its_order_once(loader: Any) -> bool:
    """Whether a loader's whole order is known to be settled by its first batch."""
    data = sys.modules["torch"].utils.data
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return False
    return all(map(_is_stock, (loader, loader.sampler, loader.batch_sampler)))


def _is_stock(sampler: Any) -> bool:
    if sampler is None:
        return True
    wrapped = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    is_stock = type(sampler).__module__.partition(".")[0] in _STOCK_PACKAGES
    return is_stock and all(map(_is_stock, wrapped))
