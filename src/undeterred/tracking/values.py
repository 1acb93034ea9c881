"""Turn the values that users hand over into ones that can be stored."""

import datetime
import enum
import operator
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from undeterred.journal.records import LONGEST_NAME_BYTES
from undeterred.system.extras import is_a
from undeterred.system.missing import is_missing
from undeterred.system.packing import LONGEST_INTEGER_BITS
from undeterred.tracking import omegaconf

_TEXT = (str, bytes)


def plain(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    """The same value in JSON's types. Arrays and tensors become numbers or nested lists.

    A missing value becomes None. Anything else goes through `fallback`, or without one raises
    `TypeError`.
    """
    if value is None or type(value) in (float, bool):
        return value
    if type(value) is int:
        return value if value.bit_length() <= LONGEST_INTEGER_BITS else hex(value)
    if type(value) is str:  # A file's name may hold bytes that are not UTF-8.
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, Mapping):
        is_lazy = is_a(value, "omegaconf", "DictConfig")
        pairs = omegaconf.entries(value) if is_lazy else value.items()
        return {name: plain(item, fallback) for name, item in by_name(pairs).items()}
    if isinstance(value, list | tuple | range):
        return [plain(item, fallback) for item in value]
    if is_a(value, "omegaconf", "ListConfig"):
        return [plain(item, fallback) for _, item in omegaconf.entries(value)]
    if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
        if value.dtype.kind in "mM":  # As numbers, which `tolist` may give, they would lose a unit.
            if value.ndim:
                return plain(list(value))
            return None if is_missing(value) else str(value)
    elif is_missing(value):
        return None
    if hasattr(type(value), "as_py"):  # One of Arrow's scalars.
        return plain(value.as_py(), fallback)
    if hasattr(type(value), "tolist") and type(listed := value.tolist()) is not type(value):
        return plain(listed, fallback)
    if isinstance(value, os.PathLike):
        return plain(os.fsdecode(value))
    if isinstance(value, enum.Enum):
        is_named = value.name is not None  # Flags, when combined or empty, may have no name.
        has_value = isinstance(value, int | float | str) or not is_named
        return plain(value.value if has_value else value.name)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, uuid.UUID):
        return str(value)
    for kind in (float, int, str):
        if isinstance(value, kind):
            return plain(kind(value))
    if fallback is not None:
        return fallback(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored")


def by_name(
    pairs: Iterable[tuple[Any, Any]], name_of: Callable[[Any], str] = str
) -> dict[str, Any]:
    """Values under their keys' text. Where two share that, as `1` and `"1"` do, both are kept."""
    pairs = list(pairs)
    texts = {key for key, _ in pairs if isinstance(key, str)}
    named: dict[str, Any] = {}
    for key, value in pairs:
        name = plain(key if type(key) is str else name_of(key))
        while name in named or (name in texts and not isinstance(key, str)):
            name += f" ({len(named) + 1 if name in named else type(key).__name__})"
        named[name] = value
    return named


def one_number(name: str, value: Any) -> float | None:
    """A metric's value as a float, or None if it is missing."""
    item = value
    try:
        if hasattr(value, "recordmask") and is_missing(value):  # Its `item` would be a number.
            return None
        if not isinstance(value, _TEXT):
            item = value.item() if hasattr(value, "item") else value
            return float(item)
    except (TypeError, ValueError, RuntimeError):
        if is_missing(item):
            return None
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
