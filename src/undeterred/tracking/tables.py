"""Bring the forms that a table comes in to one: names of columns, and rows."""

from collections.abc import ItemsView, Iterable, Mapping
from typing import Any

import numpy as np

from undeterred.system.extras import is_a
from undeterred.tracking import foreign, settings
from undeterred.tracking.values import plain

_Table = tuple[list[Any], list[Any]]


def columns_and_rows(table: Any) -> tuple[list[str], list[list[Any]]]:
    if hasattr(type(table), "toarray"):  # A sparse matrix, whose rows are matrices again.
        table = table.toarray()
    header, rows = _of_frame(table) or _of_columns(table) or _of_rows(table)
    for number, row in enumerate(rows, 1):
        if len(row) != len(header):
            raise ValueError(
                f"Row {number} of the table has {len(row)} cells, but it has {len(header)} columns."
            )
    return [str(cell(name)) for name in header], [[cell(item) for item in row] for row in rows]


def cell(value: Any) -> Any:
    """A cell in JSON's types. A missing value becomes None, and an unknown object its text."""
    return plain(value, str)


def listed(values: Any, what: str) -> list[Any]:
    is_no_list = isinstance(values, str | bytes | Mapping | set | frozenset)
    is_no_list |= hasattr(type(values), "columns")  # A frame does not iterate by rows.
    if is_no_list or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list, not a {type(values).__name__}.")
    is_array = isinstance(values, np.ndarray) and values.dtype != object
    return list(cell(values) if is_array or foreign.is_tensor(values) else values)


def _of_frame(table: Any) -> _Table | None:
    # Narwhals drops an index and refuses names that repeat, both of which only pandas has.
    if is_a(table, "pandas", "Series") or foreign.is_pandas_frame(table):
        frame = table if table.ndim == 2 else table.to_frame()
        is_default = is_a(frame.index, "pandas", "RangeIndex") and frame.index.name is None
        if not (is_default and list(frame.index) == list(range(len(frame)))):
            frame = frame.reset_index(allow_duplicates=True)
        names = [
            " ".join(map(str, name)).strip() if isinstance(name, tuple) else name
            for name in frame.columns
        ]
        return names, list(frame.itertuples(index=False, name=None))
    frame = foreign.as_frame(table)
    return None if frame is None else (frame.columns, frame.rows())


def _of_columns(table: Any) -> _Table | None:
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    elif getattr(table, "ndim", None) == 1 and table.dtype != object:
        table = {0: table}
    if not isinstance(table, Mapping):
        return None
    indexes = [values.index for values in table.values() if is_a(values, "pandas", "Series")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise ValueError("The table's columns have different indexes. Join them in a DataFrame.")
    columns = [listed(values, f"Column {name!r}") for name, values in table.items()]
    if len({len(column) for column in columns}) > 1:
        lengths = dict(zip(table, map(len, columns), strict=True))
        raise ValueError(f"A table's columns must all have one length, unlike {lengths}.")
    return list(table), list(zip(*columns, strict=True))


def _of_rows(table: Any) -> _Table:
    rows = listed(table, "A table that is not a DataFrame or a dict of columns")
    records = [settings.entries(row) for row in rows]
    if None not in records:
        named = [dict(record or ()) for record in records]
        names = list(dict.fromkeys(name for row in named for name in row))
        return names, [[row.get(name) for name in names] for row in named]
    rows = [[cell(item) for item in listed(row, "Each row of a table")] for row in rows]
    has_header = not isinstance(table, ItemsView) and _has_header(rows)
    return (rows[0], rows[1:]) if has_header else (list(range(len(rows[0]))), rows)


def _has_header(rows: list[list[Any]]) -> bool:
    """Whether the first row names the columns. One with no text, or like a later one, is data."""
    first = rows[0]
    if all(isinstance(item, str) for item in first):
        return True
    is_like_a_row = any(all(map(_may_share_a_column, first, row)) for row in rows[1:])
    return any(isinstance(item, str) for item in first) and not is_like_a_row


def _may_share_a_column(one: Any, other: Any) -> bool:
    kinds = {type(one), type(other)}
    return len(kinds) == 1 or (type(None) in kinds and str not in kinds)
