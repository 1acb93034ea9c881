"""Uneven sets of numbers, such as the steps at which to checkpoint."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import SupportsIndex


@dataclass(frozen=True)
class Range:
    """The numbers from `start` to before `end`, `step` apart, and `end - 1` if `include_last`."""

    start: int
    end: int
    step: int = 1
    include_last: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(n, SupportsIndex) for n in (self.start, self.end, self.step)):
            raise TypeError(f"A range takes whole numbers, unlike {self}.")
        if not 0 <= self.start < self.end or self.step < 1:
            raise ValueError(f"A range needs 0 <= start < end and step >= 1, unlike {self}.")

    def __iter__(self) -> Iterator[int]:
        yield from self._regular()
        yield from self._extra()

    def __len__(self) -> int:
        return len(self._regular()) + len(self._extra())

    def match(self, index: int) -> bool:
        """Return whether `index` is one of its numbers."""
        return index in self._regular() or index in self._extra()

    def __contains__(self, item: object) -> bool:
        return isinstance(item, SupportsIndex) and self.match(operator.index(item))

    @property
    def final_step(self) -> int:
        """Its last number."""
        return (self._extra() or self._regular())[-1]

    def next_immediate_step(self, index: int) -> int | None:
        """The first of its numbers that is greater than `index`, if any is."""
        passed = max((operator.index(index) - self.start) // self.step + 1, 0)
        later = itertools.chain(self._regular()[passed:], self._extra())
        return next((number for number in later if number > index), None)

    def _regular(self) -> range:
        return range(self.start, self.end, self.step)

    def _extra(self) -> list[int]:
        return [self.end - 1] if self.include_last and self.end - 1 not in self._regular() else []


@dataclass(frozen=True)
class Schedule:
    """A set of numbers, made of `intervals`: ranges in order, none overlapping the next."""

    intervals: list[Range]

    def __post_init__(self) -> None:
        if not isinstance(self.intervals, Sequence) or not all(
            isinstance(interval, Range) for interval in self.intervals
        ):
            raise TypeError(f"A schedule takes a list of Range objects, not {self.intervals!r}.")
        for earlier, later in itertools.pairwise(self.intervals):
            if later.start < earlier.end:
                raise ValueError(f"{later} must start after {earlier} has ended.")

    def __iter__(self) -> Iterator[int]:
        return (index for interval in self.intervals for index in interval)

    def __len__(self) -> int:
        return sum(map(len, self.intervals))

    def match(self, index: int) -> bool:
        """Return whether `index` is one of its numbers."""
        return any(interval.match(index) for interval in self.intervals)

    def __contains__(self, item: object) -> bool:
        return isinstance(item, SupportsIndex) and self.match(operator.index(item))

    @property
    def start(self) -> int | None:
        """Its first number, if it has any."""
        return self.intervals[0].start if self.intervals else None

    @property
    def final_step(self) -> int | None:
        """Its last number, if it has any."""
        return self.intervals[-1].final_step if self.intervals else None

    def next_immediate_step(self, index: int) -> int | None:
        """The first of its numbers that is greater than `index`, if any is."""
        later = (interval.next_immediate_step(index) for interval in self.intervals)
        return next((number for number in later if number is not None), None)
