"""Helpers for building queries and for reading their results."""

from collections.abc import Iterator, Sequence
from types import GenericAlias
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

_Row = TypeVar("_Row")
MAX_ID = 2**31 - 1
_BATCH = 5000


def has_id(column: sa.ColumnElement[int], given: int) -> sa.ColumnElement[bool]:
    """Compare a column with an id. A huge one matches nothing, instead of overflowing."""
    # `false()` would swallow the conditions beside it, which may be what joins two tables.
    return column == given if abs(given) <= MAX_ID else column.in_(())


def possible_id(given: int) -> int | None:
    """As `has_id`, for a statement that takes the id as a parameter."""
    return given if abs(given) <= MAX_ID else None


def batches(values: Sequence[_Row]) -> Iterator[Sequence[_Row]]:
    """Split values into batches, as a database takes only so many in one statement."""
    return (values[start : start + _BATCH] for start in range(0, len(values), _BATCH))


def fetch(
    connection: sa.Connection, query: sa.Executable, kind: type[_Row], /, **parameters: Any
) -> list[_Row]:
    """Run a query, and convert its rows to `kind`."""
    rows: list[_Row] = msgspec.convert(
        as_dicts(connection.execute(query, parameters)), GenericAlias(list, kind)
    )
    return rows


def as_dicts(result: "sa.CursorResult[Any]") -> list[dict[str, Any]]:
    names = [*map(str.__str__, result.keys())]  # SQLAlchemy's are a subclass of str.
    rows = [dict(zip(names, row, strict=True)) for row in result.all()]
    if masks := result.connection.get_execution_options().get("masks"):  # See `Store.masked`.
        masks.mask_rows(result.connection, rows)
    return rows
