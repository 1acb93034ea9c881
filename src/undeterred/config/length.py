"""Amounts of training, such as `{batches: n}`, and the periods and schedules made of them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, JsonValue, PlainSerializer, PlainValidator, TypeAdapter

from undeterred.config.problems import Problem, alternatives, as_error, quoted
from undeterred.config.section import Count, Flag, PositiveCount, Section

Unit = Literal["batches", "records", "epochs"]

_UNITS: tuple[Unit, ...] = get_args(Unit)
BARE_COUNT: TypeAdapter[int] = TypeAdapter(PositiveCount, config=ConfigDict(strict=True))
_SCHEDULE_UNITS: tuple[Literal["batches", "epochs"], ...] = ("batches", "epochs")


def in_exactly_one(units: Iterable[str], json_type: str) -> ConfigDict:
    """The rule as the JSON Schema has it, for editors."""
    choices: list[JsonValue] = [
        {"required": [unit], "properties": {unit: {"type": json_type}}} for unit in units
    ]
    return ConfigDict(json_schema_extra={"oneOf": choices})


@dataclass(frozen=True)
class Length:
    unit: Unit
    value: int


class WrittenLength(Section):
    """An amount of training, in exactly one unit."""

    model_config = in_exactly_one(_UNITS, "integer")

    batches: Count | None = Field(None, description="A number of batches.")
    records: Count | None = Field(None, description="A number of samples, over all slots.")
    epochs: Count | None = Field(None, description="A number of passes over the training data.")


def read_length(written: Any) -> Length:
    if isinstance(written, Length):
        return written
    if not isinstance(written, dict):
        raise ValueError(f"must be a length such as {{batches: 100}}, not {quoted(written)}")
    amounts = WrittenLength.model_validate(written).model_dump(exclude_none=True)
    lengths = [Length(unit, amounts[unit]) for unit in _UNITS if unit in amounts]
    if len(lengths) != 1:
        found = " and ".join(amounts) or "none"
        raise ValueError(f"must have exactly one of {alternatives(_UNITS)}, but has {found}")
    return lengths[0]


def read_training_length(written: Any) -> Length | int | None:
    if written is None:
        return None
    if isinstance(written, int | float):
        return BARE_COUNT.validate_python(written)
    length = read_length(written)
    if length.value == 0:
        raise as_error([Problem((length.unit,), "must be at least 1, not 0")])
    return length


def write_length(length: Length | int | None) -> Any:
    return {length.unit: length.value} if isinstance(length, Length) else length


TrainingLength = Annotated[
    Length | int | None,
    PlainValidator(read_training_length, json_schema_input_type=WrittenLength | PositiveCount),
    PlainSerializer(write_length),
]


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

    model_config = in_exactly_one(_SCHEDULE_UNITS, "array")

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
    (unit,) = (unit for unit in _SCHEDULE_UNITS if getattr(schedule, unit))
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
