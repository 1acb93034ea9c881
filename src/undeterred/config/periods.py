"""When to validate or checkpoint: after every length of training, or at points that are listed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, PlainSerializer, PlainValidator

from undeterred.config.length import (
    BARE_COUNT,
    Length,
    WrittenLength,
    in_exactly_one,
    read_length,
    write_length,
)
from undeterred.config.problems import Problem, as_error
from undeterred.config.section import Count, Flag, PositiveCount, Section

_UNITS: tuple[Literal["batches", "epochs"], ...] = ("batches", "epochs")


class WrittenRange(Section):
    """The numbers start, start + step and so on, as long as they are less than end."""

    start: Count = Field(description="The first number.")
    end: PositiveCount | None = Field(
        None, description="The first number left out. If absent, the next item's start, or none."
    )
    step: PositiveCount = Field(description="The distance between two numbers.")
    include_last: Flag = Field(False, description="Add end - 1.")


def _read_item(written: Any) -> WrittenRange | int:
    if isinstance(written, dict):
        return WrittenRange.model_validate(written)
    return BARE_COUNT.validate_python(written)


def _write_item(item: WrittenRange | int) -> Any:
    return item if isinstance(item, int) else item.model_dump()


_Item = Annotated[
    WrittenRange | int,
    PlainValidator(_read_item, json_schema_input_type=WrittenRange | PositiveCount),
]
_Items = Annotated[list[_Item], Field(min_length=1)]


class WrittenSchedule(Section):
    """Ranges and single numbers, in rising order and in exactly one unit."""

    model_config = in_exactly_one(_UNITS, "array")

    batches: _Items | None = Field(None, description="Numbers of batches completed.")
    epochs: _Items | None = Field(None, description="Numbers of epochs completed.")


@dataclass(frozen=True)
class Points:
    unit: Literal["batches", "epochs"]
    value: tuple[WrittenRange | int, ...]
    """Only the last range may have no end."""


def _read_period(written: Any) -> Length | Points:
    if isinstance(written, Points):
        return written
    if not isinstance(written, dict) or not any(isinstance(v, list) for v in written.values()):
        return read_length(written)
    if written.get("records") is not None:
        raise as_error([Problem(("records",), "cannot go with a list; count batches or epochs")])
    schedule = WrittenSchedule.model_validate(written)
    if schedule.batches and schedule.epochs:
        raise ValueError("must have exactly one of batches or epochs, but has both")
    (unit,) = (unit for unit in _UNITS if getattr(schedule, unit))
    items = getattr(schedule, unit)
    if problems := list(_out_of_order(items)):
        raise as_error(Problem((unit, index), text) for index, text in problems)
    following = [*map(_start, items[1:]), None]
    return Points(unit, tuple(map(_with_end, items, following)))


def _out_of_order(items: list[WrittenRange | int]) -> Iterator[tuple[int, str]]:
    earliest = 0
    for index, item in enumerate(items):
        start = _start(item)
        if start < earliest:
            yield index, f"starts at {start}, before the item ahead of it has ended"
        earliest = start + 1
        if isinstance(item, int):
            continue
        if item.end is not None and item.end <= start:
            yield index, f"must end after its start of {start}, not at {item.end}"
        if item.end is None and item.include_last:
            yield index, "needs an end, as it has include_last"
        earliest = item.end or earliest


def _start(item: WrittenRange | int) -> int:
    return item if isinstance(item, int) else item.start


def _with_end(item: WrittenRange | int, following: int | None) -> WrittenRange | int:
    if isinstance(item, int) or item.end is not None:
        return item
    return item.model_copy(update={"end": following})


def _write_period(period: Length | Points) -> Any:
    if isinstance(period, Length):
        return write_length(period)
    return {period.unit: [_write_item(item) for item in period.value]}


Period = Annotated[
    Length | Points,
    PlainValidator(_read_period, json_schema_input_type=WrittenLength | WrittenSchedule),
    PlainSerializer(_write_period),
]
