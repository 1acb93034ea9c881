"""Store a DataFrame exactly, with neither pickle nor pyarrow. This is a stored format.

The file is NumPy's `.npz`. Its entry `frame` is tagged JSON that describes the columns and the
indexes, and refers by name to the other entries, which hold the values that NumPy has a dtype for.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from undeterred.tracking import tagged
from undeterred.tracking.tagged import Tag

_Arrays = dict[str, Any]

_TAGS: Mapping[str, Tag] = {
    "$NA": Tag(type(pd.NA), lambda _: None, lambda _: pd.NA),
    "$NaT": Tag(type(pd.NaT), lambda _: None, lambda _: pd.NaT),
    "$timestamp": Tag(pd.Timestamp, pd.Timestamp.isoformat, pd.Timestamp),
    "$timedelta": Tag(pd.Timedelta, str, pd.Timedelta),
    "$period": Tag(
        pd.Period, lambda p: [p.ordinal, p.freqstr], lambda p: pd.Period(ordinal=p[0], freq=p[1])
    ),
    "$interval": Tag(pd.Interval, lambda i: [i.left, i.right, i.closed], lambda i: pd.Interval(*i)),
    **tagged.TAGS,
}


def write(frame: pd.DataFrame, path: Path) -> None:
    arrays: _Arrays = {}
    description = {
        "index": _describe_index(frame.index, arrays),
        "columns": _describe_index(frame.columns, arrays),
        "values": [_describe_values(column, arrays) for _, column in frame.items()],
        "attrs": frame.attrs,
    }
    arrays["frame"] = np.frombuffer(tagged.dumps(description, _TAGS), np.uint8)
    np.savez(path, **arrays)


def read(path: Path) -> pd.DataFrame:
    with np.load(path, allow_pickle=False) as arrays:
        description = tagged.loads(arrays["frame"].tobytes(), _TAGS)
        index = _index(description["index"], arrays)
        # By position, since labels may repeat.
        values = dict(enumerate(_values(part, arrays) for part in description["values"]))
        frame = pd.DataFrame(values, index=pd.RangeIndex(len(index)))
        frame.index, frame.columns = index, _index(description["columns"], arrays)
    frame.attrs = description["attrs"]
    return frame


def _describe_index(index: Any, arrays: _Arrays) -> dict[str, Any]:
    if isinstance(index, pd.RangeIndex):
        return {"range": [index.start, index.stop, index.step], "name": index.name}
    if isinstance(index, pd.MultiIndex):
        return {
            "levels": [_describe_index(level, arrays) for level in index.levels],
            "codes": [_put(codes, arrays) for codes in index.codes],
            "names": list(index.names),
        }
    values = _describe_values(pd.Series(index, dtype=index.dtype), arrays)
    return {"values": values, "name": index.name, "freq": _frequency(index)}


def _frequency(index: Any) -> str | None:
    """None too for a calendar of the user's own, which no name describes."""
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and index.freqstr:
        with contextlib.suppress(ValueError):
            if pd.tseries.frequencies.to_offset(index.freqstr) == index.freq:
                return index.freqstr
    return None


def _index(description: dict[str, Any], arrays: _Arrays) -> Any:
    if "range" in description:
        return pd.RangeIndex(*description["range"]).rename(description["name"])
    if "levels" in description:
        levels = [_index(level, arrays) for level in description["levels"]]
        codes = [arrays[name] for name in description["codes"]]
        return pd.MultiIndex(levels, codes, names=description["names"])
    values = _values(description["values"], arrays)
    index = pd.Index(values, dtype=values.dtype, name=description["name"], tupleize_cols=False)
    if description["freq"]:
        index.freq = description["freq"]
    return index


def _describe_values(values: Any, arrays: _Arrays) -> dict[str, Any]:
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and not dtype.hasobject:
        return {"array": _put(values.to_numpy(), arrays)}
    if isinstance(dtype, pd.CategoricalDtype):
        return {
            "codes": _put(values.cat.codes.to_numpy(), arrays),
            "categories": _describe_index(dtype.categories, arrays),
            "ordered": dtype.ordered,
        }
    if isinstance(dtype, pd.DatetimeTZDtype):
        utc = values.dt.tz_convert(None).to_numpy()
        return {"utc": _put(utc, arrays), "dtype": _name_of(dtype)}
    return {"items": values.tolist(), "dtype": _name_of(dtype)}


def _values(description: dict[str, Any], arrays: _Arrays) -> Any:
    if "array" in description:
        return pd.Series(arrays[description["array"]])
    if "codes" in description:
        dtype = pd.CategoricalDtype(
            _index(description["categories"], arrays), description["ordered"]
        )
        return pd.Series(pd.Categorical.from_codes(arrays[description["codes"]], dtype=dtype))
    if "utc" in description:
        utc = pd.DatetimeIndex(arrays[description["utc"]]).tz_localize("UTC")
        return pd.Series(utc).astype(description["dtype"])
    return pd.Series(description["items"], dtype=description["dtype"])


def _put(array: Any, arrays: _Arrays) -> str:
    name = str(len(arrays))
    arrays[name] = array
    return name


def _name_of(dtype: Any) -> str:
    """A dtype's name, if that rebuilds it, as only such a dtype can be read back."""
    for name in (str(dtype), repr(dtype)):
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            if pd.api.types.pandas_dtype(name) == dtype:
                return name
    raise TypeError(f"it holds values of dtype {dtype}")
