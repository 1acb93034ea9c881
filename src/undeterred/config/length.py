"""Amounts of training, written as `{batches: n}`, `{records: n}` or `{epochs: n}`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, JsonValue, PlainSerializer, PlainValidator, TypeAdapter

from undeterred.config.problems import Problem, as_error
from undeterred.config.section import Count, PositiveCount, Section
from undeterred.config.wording import alternatives, quoted

Unit = Literal["batches", "records", "epochs"]

_UNITS: tuple[Unit, ...] = get_args(Unit)
BARE_COUNT: TypeAdapter[int] = TypeAdapter(PositiveCount, config=ConfigDict(strict=True))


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
