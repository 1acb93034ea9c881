"""How long to train, when to report, validate and checkpoint, and the loops that result."""

import bisect
import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from undeterred.errors import InvalidConfigurationException, InvalidExperimentException
from undeterred.harness.schedule import Range, Schedule

# What the loop itself counts, and so can report as a searcher's time_metric.
COUNTS = ("batches", "epochs", "records")
_POLICIES = ("best", "all", "none")


class TrainUnit:
    """An amount of training: a `Batch` or an `Epoch`.

    Args:
        value: A whole number, for a length or a period; or a container of them, such as a
            `Schedule`, for exact points.
    """

    def __init__(self, value: int | Container[int]) -> None:
        if isinstance(value, str) or not (
            hasattr(value, "__index__") or isinstance(value, Container)
        ):
            raise TypeError(
                f"{type(self).__name__} takes a whole number or a container of them, not {value!r}."
            )
        self.value = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class Batch(TrainUnit):
    """A length, a period or a set of points, counted in batches."""


class Epoch(TrainUnit):
    """A length, a period or a set of points, counted in passes over the training data."""


def _batches_in(unit: TrainUnit, epoch_length: int | None) -> int:
    if not isinstance(unit, Epoch):
        return 1
    if epoch_length is None:
        raise InvalidExperimentException(
            "A length or a period is given in epochs, but the training data has no known "
            "length. Count in batches, or set records_per_epoch."
        )
    return epoch_length


class Cadence:
    """The steps at which something is due. A step is a number of batches completed."""

    def __init__(
        self,
        unit: TrainUnit | None,
        epoch_length: int | None,
        last_step: int,
        epoch_offset: int = 0,
    ) -> None:
        size = _batches_in(unit, epoch_length) if unit else 1
        zero = epoch_offset if isinstance(unit, Epoch) else 0
        runs = _runs(unit.value, (last_step - zero) // size) if unit else ()
        # In order, and none empty.
        self._runs = [
            range(zero + r.start * size, zero + r.stop * size, r.step * size) for r in runs if r
        ]

    def __contains__(self, step: int) -> bool:
        return self.next_after(step - 1, step + 1) == step

    def next_after(self, step: int, limit: int) -> int:
        """The first due step after this one, or `limit` if that comes sooner."""
        return next((run[0] for run in self.between(step, limit)), limit)

    def between(self, start: int, end: int) -> Iterator[range]:
        """The due steps after `start`, up to and including `end`."""
        first = bisect.bisect_right(self._runs, start, key=lambda run: run[-1])
        for index in range(first, len(self._runs)):
            run = self._runs[index]
            if run[0] > end:
                return
            if part := run[bisect.bisect_right(run, start) : bisect.bisect_right(run, end)]:
                yield part


def _runs(value: int | Container[int], last: int) -> Iterator[range]:
    """A unit's points as evenly spaced runs, so that a long schedule is never spelt out."""
    if isinstance(value, Schedule | Range):
        for interval in value.intervals if isinstance(value, Schedule) else [value]:
            yield range(interval.start, min(interval.end, last + 1), interval.step)
            if (final := interval.final_step) not in range(
                interval.start, interval.end, interval.step
            ):
                yield range(final, final + 1)
    elif not isinstance(value, Container):
        period = max(int(value), 1)
        yield range(period, last + 1, period)
    elif isinstance(value, range) and value.step > 0:
        yield value
    elif isinstance(value, Iterable):
        yield from (range(point, point + 1) for point in sorted({int(point) for point in value}))
    else:
        yield from (range(point, point + 1) for point in range(last + 1) if point in value)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A trial's length, and its periods. A period of None means only at the end."""

    max_length: TrainUnit
    validation_period: TrainUnit | None = None
    checkpoint_period: TrainUnit | None = None
    reporting_period: TrainUnit | None = field(default_factory=lambda: Batch(100))
    checkpoint_policy: str = "best"
    initial_validation: bool = False
    validation_batches: int | None = None
    # Further points to validate at, where a searcher judges the trial.
    milestones: TrainUnit | None = None

    def __post_init__(self) -> None:
        for name in ("max_length", "validation_period", "checkpoint_period", "reporting_period"):
            if not isinstance(getattr(self, name), TrainUnit | None):
                raise TypeError(f"{name} must be Batch(...) or Epoch(...).")
        if isinstance(self.max_length.value, Container) or self.max_length.value < 1:
            raise ValueError(f"max_length must be one number above 0, not {self.max_length}.")
        if self.checkpoint_policy not in _POLICIES:
            raise ValueError(f"checkpoint_policy must be one of {', '.join(_POLICIES)}.")

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], hparams: Mapping[str, Any], milestones: Sequence[int] = ()
    ) -> "Plan":
        """The plan of a class entrypoint, from its resolved config."""
        return cls(
            max_length=configured_length(config, hparams),
            validation_period=_unit(config["min_validation_period"], hparams),
            checkpoint_period=_unit(config["min_checkpoint_period"], hparams),
            reporting_period=Batch(config["scheduling_unit"]),
            checkpoint_policy=config["checkpoint_policy"],
            initial_validation=config["perform_initial_validation"],
            milestones=_points(config["searcher"].get("time_metric"), milestones, hparams),
        )

    def for_one_batch(self) -> "Plan":
        return replace(self, max_length=Batch(1), validation_batches=1)

    def last_step(self, epoch_length: int | None, epoch_offset: int = 0) -> int:
        assert not isinstance(self.max_length.value, Container)
        zero = epoch_offset if isinstance(self.max_length, Epoch) else 0
        return zero + int(self.max_length.value) * _batches_in(self.max_length, epoch_length)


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
    """A validation. `eval_steps` limits its batches, and None is one whole pass."""

    eval_steps: int | None = None


def segment(
    start: int, end: int, checkpoints: Iterable[range], max_steps: int, eval_steps: int | None
) -> TrainingLoop:
    """Describe a segment. `checkpoints` holds the steps within it, in ranges that are not empty."""
    ranges = [Range(due[0] - start - 1, due[-1] - start, due.step) for due in checkpoints]
    length = end - start
    if start < end == max_steps and not (ranges and ranges[-1].end == length):
        ranges.append(Range(length - 1, length))
    return TrainingLoop(start, length, Schedule(ranges) if ranges else None, max_steps, eval_steps)


def configured_length(config: Mapping[str, Any], hparams: Mapping[str, Any]) -> TrainUnit:
    searcher = config["searcher"]
    length = searcher.get("max_length")
    if length is None and searcher.get("time_metric") in COUNTS:
        length = {searcher["time_metric"]: searcher["max_time"]}
    unit = _unit(length, hparams) if isinstance(length, Mapping) else None
    if unit is None:
        raise InvalidExperimentException(
            "The trial's length is not known. Set searcher.max_length with a unit, such as "
            "{batches: 1000} or {epochs: 3}."
        )
    return unit


def _unit(length: Mapping[str, Any], hparams: Mapping[str, Any]) -> TrainUnit | None:
    ((unit, count),) = length.items()
    if isinstance(count, list):
        count = Schedule([_range(written) for written in count])
    if count == 0:
        return None
    if unit == "records":
        return Batch(max(count // batch_size_in(hparams), 1))
    return Epoch(count) if unit == "epochs" else Batch(count)


def _range(written: int | Mapping[str, Any]) -> Range:
    if isinstance(written, int):
        return Range(written, written + 1)
    end = written["end"] or sys.maxsize
    return Range(written["start"], end, written["step"], written["include_last"])


def _points(
    unit: str | None, counts: Sequence[int], hparams: Mapping[str, Any]
) -> TrainUnit | None:
    if not counts or unit not in COUNTS:
        return None
    if unit == "records":
        return Batch([-(-count // batch_size_in(hparams)) for count in counts])
    return Epoch(counts) if unit == "epochs" else Batch(counts)


def batch_size_in(hparams: Mapping[str, Any]) -> int:
    size = hparams.get("global_batch_size")
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise InvalidConfigurationException(
            "The hyperparameter global_batch_size must be a whole number above 0, "
            + ("and it is not set." if size is None else f"not {size!r}.")
        )
    return size
