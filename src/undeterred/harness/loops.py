"""What callbacks are told about the segment or validation that is under way."""

from collections.abc import Iterable
from dataclasses import dataclass

from undeterred.harness.schedule import Range, Schedule


@dataclass(frozen=True)
class TrainingLoop:
    """A segment: the training between two validations, or what is left of it after a resume.

    `checkpoint_steps` holds the zero-based indices, within the segment, of the batches that are
    due to be followed by a checkpoint. Those that `checkpoint_policy` adds are not known yet.
    `eval_steps` is that of the validation which follows.
    """

    start_step: int
    train_steps: int
    checkpoint_steps: Schedule | None
    max_steps: int
    eval_steps: int | None = None


@dataclass(frozen=True)
class ValidationLoop:
    """`eval_steps` limits the number of batches; None is one whole pass."""

    eval_steps: int | None = None


def segment(
    start: int, end: int, checkpoints: Iterable[range], max_steps: int, eval_steps: int | None
) -> TrainingLoop:
    """`checkpoints` holds the steps within the segment, in ranges that are not empty."""
    ranges = [Range(due[0] - start - 1, due[-1] - start, due.step) for due in checkpoints]
    length = end - start
    if start < end == max_steps and not (ranges and ranges[-1].end == length):
        ranges.append(Range(length - 1, length))
    return TrainingLoop(start, length, Schedule(ranges) if ranges else None, max_steps, eval_steps)
