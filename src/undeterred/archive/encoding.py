"""The stored form of an archive's rows."""

import functools
import types
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa

from undeterred.archive.container import BadArchive, Rows
from undeterred.catalog import schema as t
from undeterred.catalog.transfer.tables import LEFT_OUT, Row, in_batches

_MOST_ROWS_READ = 100_000


def encode(table: sa.Table, rows: Iterator[Row], dialect: sa.Dialect) -> Iterator[Rows]:
    """Encode rows in batches. Values go as the catalog holds them, so that JSON is text."""
    coded = _coded_columns(table)
    stored = (
        row | {name: kind.process_bind_param(row[name], dialect) for name, kind in coded.items()}
        for row in rows
    )
    for batch in in_batches(stored):
        packed = msgspec.msgpack.encode([list(row.values()) for row in batch])
        yield Rows(str(table.name), list(batch[0]), msgspec.Raw(packed))


def decode(entry: Rows, dialect: sa.Dialect) -> tuple[sa.Table, list[Row]]:
    table = t.tables.tables.get(entry.table)
    if table is None or table in LEFT_OUT:
        raise BadArchive(f"it holds rows of an unknown table, {entry.table!r}")
    if unknown := [name for name in entry.columns if name not in table.c]:
        raise BadArchive(f"its {table.name} have an unknown column, {unknown[0]!r}")
    shape: Any = types.GenericAlias(tuple, tuple(_stored_type(table.c[n]) for n in entry.columns))
    batch: Any = Annotated[list[shape], msgspec.Meta(max_length=_MOST_ROWS_READ)]
    checked = msgspec.msgpack.decode(entry.rows, type=batch)
    rows = [dict(zip(entry.columns, values, strict=True)) for values in checked]
    for name, kind in _coded_columns(table).items():
        for row in rows if name in entry.columns else ():
            row[name] = kind.process_result_value(row[name], dialect)
    return table, rows


@functools.cache
def _coded_columns(table: sa.Table) -> dict[str, sa.TypeDecorator[Any]]:
    return {str(c.name): c.type for c in table.c if isinstance(c.type, sa.TypeDecorator)}


def _stored_type(column: sa.Column[Any]) -> Any:
    kind = column.type.impl_instance if isinstance(column.type, sa.TypeDecorator) else column.type
    return kind.python_type | None if column.nullable else kind.python_type
