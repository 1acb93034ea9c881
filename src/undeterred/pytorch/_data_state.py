"""What a training stream needs of the state finder, to go back to where a pass began."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from undeterred.harness.arrays import copy_of
from undeterred.harness.found.state import Snapshot, StateFinder
from undeterred.harness.found.walk import is_users

# The data's roots. What several of them hold belongs to the first.
DATASET, SAMPLER, LOADER = "dataset", "sampler", "loader"

_MOST_STEERED = 8

# The state of the data at some moment: under "data", and for a source that reads them, "weights".
Mark = dict[str, Any]


class DataState:
    """Saves and restores the state of a trial's training data.

    A running generator cannot be saved, and nor can a worker. So the state that they began with is
    marked, and a resume goes back to the mark, begins them again, and replays them.
    """

    def __init__(self, finder: StateFinder, models: Sequence[torch.nn.Module]) -> None:
        self._finder = finder
        # A sampler that mines hard examples ranks them with the weights of its pass's start.
        self.reads_models = bool({DATASET, SAMPLER} & {*finder.leading_to_models})
        self._models = models if self.reads_models else ()
        self._latest: Snapshot | None = None
        self._is_fork = False
        self.objects = finder.data_objects
        self.signature = finder.data_signature
        self.first_call = finder.first_call

    def mark(self) -> Mark:
        return {"data": self._finder.mark(), "weights": self._weights()}

    def is_whole(self, mark: Mark) -> bool:
        """Whether a mark holds all that one pass leaves to the next, as far as can be seen."""
        has_files = any(isinstance(thing, io.IOBase) for thing in self.objects)
        return not (has_files or mark["data"]["lost"])

    @contextlib.contextmanager
    def replaying(self, latest: Snapshot | None, is_fork: bool) -> Iterator[None]:
        """`rewind` may be called inside this. The models get their weights back afterwards."""
        self._latest, self._is_fork = latest, is_fork
        weights = self._weights()
        yield
        self._load(weights)
        self._latest = None

    def rewind(self, mark: Mark | None) -> None:
        if mark is not None and self._latest is not None:
            self._finder.rewind(mark["data"], self._latest, is_fork=self._is_fork)
            self._load(mark["weights"])

    def _weights(self) -> list[dict[str, Any]]:
        return [
            {
                name: copy_of(v) if torch.is_tensor(v) else v
                for name, v in model.state_dict().items()
            }
            for model in self._models
        ]

    def _load(self, weights: list[dict[str, Any]]) -> None:
        for model, saved in zip(self._models, weights, strict=False):
            model.load_state_dict(saved, strict=False)


class Steering:
    """Records the plain attributes that training sets on a source between two of its items.

    Where a generator has got to depends on them, so its replay sets them at the same points.
    """

    def __init__(self, objects: Sequence[Any]) -> None:
        own = (thing for thing in objects if not callable(thing) and is_users(type(thing)))
        self._spaces = [vars(thing) for thing in own if type(thing).__dictoffset__][:_MOST_STEERED]
        self._before: list[dict[str, Any]] = []
        # By the number of the item that follows: the object's place, the name and the value.
        self.log: dict[int, list[tuple[int, str, Any]]] = {}

    def after_item(self) -> None:
        self._before = [space.copy() for space in self._spaces]

    def before_item(self, number: int, *, is_replaying: bool) -> None:
        if is_replaying:
            for place, name, value in self.log.get(number, ()):
                self._spaces[place][name] = value
            return
        for place, (space, before) in enumerate(zip(self._spaces, self._before, strict=False)):
            for name, value in space.items():
                if type(value) in (bool, int, float) and before.get(name) is not value:
                    self.log[number] = [*self.log.get(number, ()), (place, name, value)]


class ChangeDetector:
    """Tells whether the data was changed between two moments, which a resume may lie between."""

    def __init__(self, signature: Callable[[], Any]) -> None:
        self._signature = signature
        self._first: Any = None
        self._has_changed: bool | None = None

    def start(self) -> None:
        self._first, self._has_changed = self._signature(), False

    def state(self) -> bool | None:
        """Whether it has changed so far. None if this has not been started."""
        if self._has_changed is False and self._signature() != self._first:
            return True
        return self._has_changed

    def resume(self, state: bool | None) -> None:
        if state is not None:
            self.start()
        self._has_changed = state

    def stop(self) -> bool:
        has_changed, self._has_changed = bool(self.state()), None
        return has_changed
