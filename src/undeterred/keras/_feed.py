"""Load training batches one at a time, when hooks have had their say, and keep the place."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from undeterred.errors import InvalidExperimentException
from undeterred.harness.found.state import Snapshot
from undeterred.keras._sources import END, Batches, Source


@dataclasses.dataclass
class Place:
    """A pass over the data, how many of its batches have been used, and how many it has."""

    number: int = 0
    used: int = 0
    length: int | None = None


class TrainingFeed:
    """The batches of pass after pass. A pass begins with its first batch and ends with its last.

    `mark` is a stream's state as its pass began, from which a resume reads that pass again.
    """

    def __init__(self, source: Source, class_weight: Mapping[int, float] | None) -> None:
        self.place = Place()
        self.mark: Snapshot | None = None
        self._source = source
        self._class_weight = class_weight
        self._pass: Batches | None = None
        self._ahead: list[Any] = []
        self._has_loaded = False

    def begin_pass(self) -> None:
        """Does nothing within a pass."""
        if self._pass is None:
            source, place = self._source, self.place
            source.begin(place.number)
            place.length = source.measure()
            self.mark = source.finder.mark() if source.is_stream else None
            self._pass = source.read(place.number, 0, place.length)

    def take(self) -> Any:
        self.begin_pass()
        while (batch := self._ahead.pop() if self._ahead else self._load()) is END:
            if not self.place.used:
                raise InvalidExperimentException(
                    f"Pass {self.place.number + 1} over the training data holds no batches."
                )
            self._end_pass()
            self.begin_pass()
        self.place.used += 1
        return _weighted(packed(batch), self._class_weight)

    def end_batch(self) -> None:
        """End the pass if this was its last batch. A stream may be longer than it says."""
        if self.place.used == self.place.length:
            if (batch := self._load()) is END:
                self._end_pass()
            else:
                self._ahead.append(batch)

    def resume(self, place: Place, mark: Snapshot | None, rewind: Callable[[], None]) -> None:
        """Go to a place. This changes the data's state, so restore that afterwards."""
        source, self.place, self.mark = self._source, place, mark
        source.skip(place.number)
        if not place.used:
            return
        rewind()
        source.begin(place.number)
        place.length = source.measure() if place.length is None else place.length
        self._pass = source.read(place.number, place.used, place.length)
        for _ in range(place.used if source.is_stream else 0):
            self._load()

    def replay_passes(self, count: int) -> None:
        """Bring data whose state was not saved through the beginnings and ends of these passes."""
        for number in range(count):
            self._source.begin(number)
            self._source.end(number)

    def close(self) -> None:
        if self._pass is not None:
            self._pass.close()

    def _load(self) -> Any:
        assert self._pass is not None
        with contextlib.ExitStack() as stack:
            if not self._has_loaded:
                self._has_loaded = True
                stack.enter_context(self._source.finder.first_call(may_cache=True))
            return next(self._pass, END)

    def _end_pass(self) -> None:
        self._source.end(self.place.number)
        self.place, self.mark, self._pass = Place(self.place.number + 1), None, None


def samples_in(batch: Any) -> int:
    return int(next(part for part in keras.tree.flatten(batch) if part is not None).shape[0])


def packed(batch: Any) -> Any:
    """Return a batch as `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    while parts[-1] is None:
        parts.pop()
    return keras.tree.lists_to_tuples(parts)


def _weighted(batch: Any, class_weight: Mapping[int, float] | None) -> Any:
    if not class_weight:
        return batch
    if len(batch) != 2 or keras.tree.is_nested(batch[1]):
        raise InvalidExperimentException(
            "class_weight needs batches of (x, y), with one y and no sample weights."
        )
    labels = keras.ops.convert_to_numpy(batch[1])
    if labels.ndim > 1:
        labels = labels.argmax(-1) if labels.shape[-1] > 1 else labels.squeeze(-1)
    weights = np.ones(labels.shape, keras.config.floatx())
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = weight
    return (*batch, weights)
