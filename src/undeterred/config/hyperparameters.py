"""The search space: constants, ranges and nested groups of them."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter
from typing_extensions import TypeAliasType

from undeterred.config.problems import KeyPath, Problem
from undeterred.config.section import Integer, PositiveCount, Section, read_variant

RANGE_TYPES = ("int", "double", "log")


class Const(Section):
    """A hyperparameter with one value."""

    type: Literal["const"] = "const"
    val: JsonValue = Field(description="The value.")


class Categorical(Section):
    """A hyperparameter that takes one of a list of values."""

    type: Literal["categorical"] = "categorical"
    vals: list[JsonValue] = Field(min_length=1, description="The values to choose from.")


class _Range(Section):
    count: PositiveCount | None = Field(
        None, description="How many evenly spaced values a grid search tries."
    )

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        low, high = written.get("minval"), written.get("maxval")
        if isinstance(low, int | float) and isinstance(high, int | float) and low >= high:
            yield Problem((), f"needs minval ({low}) to be less than maxval ({high})")


class Int(_Range):
    """A whole number, drawn uniformly with both ends included."""

    type: Literal["int"] = "int"
    minval: Integer = Field(description="The smallest value.")
    maxval: Integer = Field(description="The largest value.")


class Double(_Range):
    """A real number, drawn uniformly."""

    type: Literal["double"] = "double"
    minval: float = Field(description="The smallest value.")
    maxval: float = Field(description="The largest value.")


class Log(_Range):
    """A power of `base`, whose exponent is drawn uniformly."""

    type: Literal["log"] = "log"
    base: float = Field(gt=0, description="The base, often 10.")
    minval: float = Field(description="The smallest exponent: -4 for 0.0001 in base 10.")
    maxval: float = Field(description="The largest exponent.")

    @classmethod
    def _conflicts(cls, written: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super()._conflicts(written)
        base = written.get("base")
        if not isinstance(base, int | float) or base <= 0:
            return
        for key in ("minval", "maxval"):
            power = written.get(key)
            if isinstance(power, int | float) and power * math.log(base) > _LARGEST_LOGARITHM:
                yield Problem((key,), f"is an exponent, and {base} to the {power} is too large")


Hyperparameter = Const | Categorical | Int | Double | Log
SearchSpace = TypeAliasType("SearchSpace", "dict[str, Hyperparameter | SearchSpace]")

_LARGEST_LOGARITHM = math.log(sys.float_info.max)
_OTHER_TOOLS_TYPES = {
    **dict.fromkeys(("float", "uniform"), "use double"),
    **dict.fromkeys(("choice", "bool"), "use categorical, with vals"),
    **dict.fromkeys(("loguniform", "log_uniform"), "use log, with base and exponents as bounds"),
}


def is_group(written: Any) -> bool:
    return isinstance(written, dict) and "type" not in written


def read_search_space(written: Any) -> SearchSpace:
    return _GROUP.validate_python(written)


def _read_entry(written: Any) -> Section | SearchSpace:
    if is_group(written):
        return read_search_space(written)
    if not isinstance(written, dict | Section):
        return Const(val=written)
    hint = "; a constant with a type key of its own goes in {type: const, val: ...}"
    return read_variant(written, "type", get_args(Hyperparameter), _OTHER_TOOLS_TYPES, hint)


_GROUP: TypeAdapter[SearchSpace] = TypeAdapter(
    dict[str, Annotated[Any, BeforeValidator(_read_entry)]]
)


def written_entries(group: Any, path: KeyPath) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Yield the groups and typed hyperparameters at any depth of a written search space."""
    for name, entry in group.items() if isinstance(group, dict) else ():
        if isinstance(entry, dict):
            yield (*path, name), entry
        if is_group(entry):
            yield from written_entries(entry, (*path, name))
