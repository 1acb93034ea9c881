"""Strict JSON for values that JSON has no type for. This is a stored format.

Such a value becomes an object whose only key names its type: `{"$tuple": [1, 2]}`, or
`{"$float": "NaN"}`. Everything else is written as it is. Reading runs no stored code.
"""

import base64
import datetime
import decimal
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from undeterred.system.extras import is_a
from undeterred.system.missing import is_masked_array
from undeterred.tracking.values import plain


class Tag(NamedTuple):
    """How to take a type apart into simpler values, and to put it together again."""

    kind: type
    split: Callable[[Any], Any]
    join: Callable[[Any], Any]


def _split_array(array: "np.ndarray[Any, Any]") -> list[Any]:
    if array.dtype.kind not in "biufU" or is_masked_array(array):
        raise TypeError(f"it holds a {type(array).__name__} of dtype {array.dtype}")
    return [array.dtype.str, list(array.shape), array.ravel().tolist()]


def _split_datetime(moment: datetime.datetime) -> str:
    if getattr(moment, "nanosecond", 0):  # Pandas' subclasses; that of NaT is NaN.
        raise TypeError(f"it holds {moment!r}, which a datetime cannot")
    return moment.isoformat()


# The first that fits is used, so a subclass comes before its base.
TAGS: Mapping[str, Tag] = {
    "$float": Tag(float, json.dumps, float),
    "$dict": Tag(Mapping, lambda mapping: [list(item) for item in mapping.items()], dict),
    "$tuple": Tag(tuple, list, tuple),
    "$set": Tag(set, list, set),
    "$bytes": Tag(bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "$path": Tag(Path, str, Path),
    "$decimal": Tag(decimal.Decimal, str, decimal.Decimal),
    "$datetime": Tag(datetime.datetime, _split_datetime, datetime.datetime.fromisoformat),
    "$date": Tag(datetime.date, lambda day: day.isoformat(), datetime.date.fromisoformat),
    "$time": Tag(datetime.time, lambda time: time.isoformat(), datetime.time.fromisoformat),
    "$array": Tag(np.ndarray, _split_array, lambda a: np.array(a[2], a[0]).reshape(a[1])),
}


def dumps(value: Any, tags: Mapping[str, Tag] = TAGS) -> bytes:
    try:
        return json.dumps(_encode(value, tags), allow_nan=False, separators=(",", ":")).encode()
    except RecursionError:
        raise TypeError("it holds itself, or is nested too deeply") from None


def loads(data: bytes, tags: Mapping[str, Tag] = TAGS) -> Any:
    def untagged(found: dict[str, Any]) -> Any:
        if not _looks_tagged(found):
            return found
        ((name, parts),) = found.items()
        return tags[name].join(parts)

    return json.loads(data, object_hook=untagged)


def _looks_tagged(mapping: Mapping[str, Any]) -> bool:
    return len(mapping) == 1 and next(iter(mapping)).startswith("$")


def _encode(value: Any, tags: Mapping[str, Tag]) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if is_a(value, "omegaconf", "Container"):  # Some of its entries may not resolve.
        value = plain(value, lambda other: other)
    if isinstance(value, list):
        return [_encode(item, tags) for item in value]
    has_text_keys = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    if has_text_keys and not _looks_tagged(value):
        return {key: _encode(item, tags) for key, item in value.items()}
    for name, tag in tags.items():
        if isinstance(value, tag.kind):
            return {name: _encode(tag.split(value), tags)}
    raise TypeError(f"it holds a value of type {type(value).__name__}")
