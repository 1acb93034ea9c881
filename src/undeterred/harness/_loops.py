"""What callbacks are told about the segment or validation that is under way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Range:
    """The indices of `range(start, end, step)`, and with `include_last` also `end - 1`."""

    start: int
    end: int
    step: int = 1
    include_last: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.start < self.end or self.step < 1:
            raise ValueError(f"A range needs 0 <= start < end and step >= 1, unlike {self}.")

    def __iter__(self) -> Iterator[int]:
        yield from self._regular()
        yield from self._extra()

    def __len__(self) -> int:
        return len(self._regular()) + len(self._extra())

    def match(self, index: int) -> bool:
        return index in self._regular() or index in self._extra()

    def _regular(self) -> range:
        return range(self.start, self.end, self.step)

    def _extra(self) -> list[int]:
        return [self.end - 1] if self.include_last and self.end - 1 not in self._regular() else []


@dataclass(frozen=True)
class Schedule:
    """Ranges in order, none overlapping the next."""

    intervals: list[Range]

    def __post_init__(self) -> None:
        for earlier, later in zip(self.intervals, self.intervals[1:], strict=False):
            if later.start < earlier.end:
                raise ValueError(f"{later} must start after {earlier} has ended.")

    def __iter__(self) -> Iterator[int]:
        return (index for interval in self.intervals for index in interval)

    def __len__(self) -> int:
        return sum(map(len, self.intervals))

    def match(self, index: int) -> bool:
        return any(interval.match(index) for interval in self.intervals)


@dataclass(frozen=True)
class TrainingLoop:
    """A segment: the training between two validations, or what is left of it after a resume.

    `checkpoint_steps` holds the zero-based indices, within the segment, of the batches that are
    due to be followed by a checkpoint. Those that `checkpoint_policy` adds are not known yet.
    """

    start_step: int
    train_steps: int
    checkpoint_steps: Schedule | None
    max_steps: int


@dataclass(frozen=True)
class ValidationLoop:
    """`eval_steps` limits the number of batches; None is one whole pass."""

    eval_steps: int | None = None


def segment(start: int, end: int, checkpoints: Sequence[int], max_steps: int) -> TrainingLoop:
    if isinstance(checkpoints, range) and checkpoints:
        ranges = [Range(checkpoints[0] - start - 1, checkpoints[-1] - start, checkpoints.step)]
    else:
        ranges = [Range(step - start - 1, step - start) for step in checkpoints]
    if start < end == max_steps and end not in checkpoints:
        ranges.append(Range(end - start - 1, end - start))
    return TrainingLoop(start, end - start, Schedule(ranges) if ranges else None, max_steps)
