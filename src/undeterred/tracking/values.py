"""Turn the values that users hand over into ones that can be stored."""

import datetime
import enum
import operator
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from undeterred.store.intake.records import LONGEST_NAME_BYTES


def plain(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    """The same value in JSON's types. Arrays and tensors become numbers or nested lists.

    Anything else goes through `fallback`, or without one raises `TypeError`.
    """
    if value is None or type(value) in (float, bool):
        return value
    if type(value) is int:
        return value if -(2**63) <= value < 2**64 else float(value)
    if type(value) is str:  # A file's name may hold bytes that are not UTF-8.
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, Mapping):
        return {plain(str(key)): plain(item, fallback) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, fallback) for item in value]
    if hasattr(type(value), "tolist") and type(listed := value.tolist()) is not type(value):
        return plain(listed, fallback)
    if isinstance(value, os.PathLike):
        return plain(os.fsdecode(value))
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, int | float | str) else value.name
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    for kind in (float, int, str):
        if isinstance(value, kind):
            return kind(value)
    if fallback is not None:
        return fallback(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored")


def one_number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{name!r} must be one number, not {value!r}.")


def texts(argument: str, given: str | Iterable[str]) -> list[str]:
    listed = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(text, str) for text in listed):
        raise TypeError(f"{argument} must be text, not {given!r}.")
    return [plain(text) for text in dict.fromkeys(listed)]


def checked_step(step: Any) -> int:
    if type(step) is int and -(2**63) < step < 2**63:
        return step
    try:
        whole = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        raise TypeError(f"A step must be a whole number, not {step!r}.") from None
    if not -(2**63) < whole < 2**63:
        raise ValueError(f"The step {whole} does not fit in 64 bits.")
    return whole


def checked_group(group: str) -> str:
    if not isinstance(group, str) or not group or "." in group:
        raise ValueError(f"A group's name must be text without a dot, not {group!r}.")
    checked_name(group, "group")
    return group


def checked_name(name: Any, of: str = "metric") -> str:
    text: str = plain(str(name))
    if (size := len(text.encode())) > LONGEST_NAME_BYTES:
        raise ValueError(
            f"The name of the {of} {text[:40]!r}... takes {size:,} bytes, and the limit is "
            f"{LONGEST_NAME_BYTES:,} bytes."
        )
    return text
