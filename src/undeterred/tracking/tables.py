"""Bring the forms that a table comes in to one: names of columns, and rows."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from undeterred.tracking import foreign
from undeterred.tracking.values import plain


def columns_and_rows(table: Any) -> tuple[list[str], list[list[Any]]]:
    header, rows = _of_frame(table) if foreign.is_frame(table) else _of_containers(table)
    for number, row in enumerate(rows, 1):
        if len(row) != len(header):
            raise ValueError(
                f"Row {number} of the table has {len(row)} cells, but its header has {len(header)}."
            )
    return [str(cell(name)) for name in header], [[cell(item) for item in row] for row in rows]


def cell(value: Any) -> Any:
    """In JSON's types. Pandas' missing values become None, and unknown objects their text."""
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    # As numbers, which is what `tolist` may give, these would lose their unit.
    return str(value) if isinstance(value, np.datetime64 | np.timedelta64) else plain(value, str)


def listed(values: Any, what: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, not a {type(values).__name__}.")
    return list(values.tolist() if foreign.is_tensor(values) else values)  # type: ignore[attr-defined]


def _of_frame(frame: Any) -> tuple[list[Any], list[Any]]:
    if frame.index.name is not None or not foreign.is_a(frame.index, "pandas", "RangeIndex"):
        frame = frame.reset_index(allow_duplicates=True)
    names = [
        " ".join(map(str, name)).strip() if isinstance(name, tuple) else name
        for name in frame.columns
    ]
    return names, list(frame.itertuples(index=False, name=None))


def _of_containers(table: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(table, Mapping):
        columns = [listed(values, f"Column {name!r}") for name, values in table.items()]
        if len({len(column) for column in columns}) > 1:
            lengths = dict(zip(table, map(len, columns), strict=True))
            raise ValueError(f"A table's columns must all have one length, unlike {lengths}.")
        return list(table), list(zip(*columns, strict=True))
    rows = listed(table, "A table that is not a DataFrame or a dict of columns")
    if all(isinstance(row, Mapping) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        return names, [[row.get(name) for name in names] for row in rows]
    header, *body = (listed(row, "Each row of a table") for row in rows)
    return header, body
