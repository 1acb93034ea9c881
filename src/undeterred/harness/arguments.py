"""Check a callback's arguments, which may come straight from a config."""

import math
import numbers
from collections.abc import Collection
from typing import Any

from undeterred.errors import suggestion


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def number(name: str, value: Any, least: float, below: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not least <= float(value) < below:
        limit = "finite" if below == math.inf else f"below {below}"
        raise ValueError(f"{name} must be at least {least} and {limit}, not {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false, not {value!r}.")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"{name} must be a name, not {value!r}.")
    return value


def names(name: str, value: Any) -> list[str]:
    """One name, or a list of them."""
    listed = list(value) if isinstance(value, list | tuple) else [value]
    if not listed or not all(isinstance(item, str) and item for item in listed):
        raise TypeError(f"{name} must be a name or a list of names, not {value!r}.")
    return listed


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} cannot be {value!r}. {suggestion(str(value), options)}")
    return value
