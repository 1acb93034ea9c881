"""Which rows belong to an experiment, as the schema's foreign keys tell, and their stored form."""

import functools
import types
from collections.abc import Collection, Iterator
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa

from undeterred.archive.container import BadArchive, Rows
from undeterred.catalog import schema as t

Row = dict[str, Any]

# What experiments share travels with any that refers to it, and is known by these columns.
SHARED = {t.workspaces: ("name",), t.projects: ("workspace_id", "name"), t.models: ("name",)}
# These describe one store's own business: its journals, files to remove, and its server.
LEFT_OUT = (
    *(t.writers, t.removals),
    *(t.users, t.tokens, t.attempt_tokens, t.leases, t.served_experiments),
)
# Each comes after those that it refers to, even `search_events`, which has no key to `reports`.
CARRIED = sorted(
    (table for table in t.tables.sorted_tables if table not in LEFT_OUT),
    key=lambda table: table is t.search_events,
)

_BATCH_ROWS = 2000
_BATCH_BYTES = 4 * 2**20
_MOST_ROWS_READ = 100_000


def belongs(table: sa.Table, experiment_ids: Collection[int]) -> sa.ColumnElement[bool]:
    if table is t.experiments:
        # Written into the statement, as a database takes only so many parameters.
        listed = list(experiment_ids)
        return table.c.id.in_(sa.bindparam(None, listed, expanding=True, literal_execute=True))
    if table in SHARED:
        users = [key for other in CARRIED for key in other.foreign_keys if key.references(table)]
        return sa.or_(*(_among(key.column, key.parent, experiment_ids) for key in users))
    owner = next(key for c in table.c for key in c.foreign_keys if key.column.table not in SHARED)
    return _among(owner.parent, owner.column, experiment_ids)


def _among(
    column: sa.Column[Any], other: sa.Column[Any], experiment_ids: Collection[int]
) -> sa.ColumnElement[bool]:
    return column.in_(sa.select(other).where(belongs(other.table, experiment_ids)))


def rows_of(
    connection: sa.Connection, table: sa.Table, experiment_ids: Collection[int]
) -> Iterator[Row]:
    """In the order of their ids, which for most tables is the order that they happened in."""
    query = table.select().where(belongs(table, experiment_ids)).order_by(*table.primary_key)
    names = [str(column.name) for column in table.c]
    with connection.execute(query.execution_options(stream_results=True)) as result:
        yield from (dict(zip(names, row, strict=True)) for row in result)


def in_batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(len(value) for value in row.values() if isinstance(value, bytes | str))
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encode(table: sa.Table, rows: Iterator[Row], dialect: sa.Dialect) -> Iterator[Rows]:
    """Values go as the catalog holds them, so that JSON is text."""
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
