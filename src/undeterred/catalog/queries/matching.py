"""Which trials a filter matches, in order and a page at a time."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.queries import filter_sql, filters
from undeterred.catalog.queries.filters import Attribute, Field, Filter, SortKey
from undeterred.catalog.rows import ExperimentRow, TrialRow
from undeterred.catalog.sql import MAX_ID, batches, fetch
from undeterred.errors import NotFoundException, UndeterredError

_Row = TypeVar("_Row", ExperimentRow, TrialRow)

_MAX_SORT_KEYS = 8
_PLACES = (Attribute("project"), Attribute("workspace"))


class Matcher(filter_sql.Compiler):
    """Finds the trials that a filter matches. A subclass reads the fields from other tables."""

    id: sa.Column[int] = t.trials.c.id

    def ids(
        self,
        tree: Filter,
        scope: Sequence[sa.ColumnElement[bool]],
        keys: Sequence[SortKey],
        limit: int | None,
        offset: int = 0,
    ) -> tuple[int, Sequence[int]]:
        """How many match, and a page of them. Ties go by id. `scope` may read `experiments`.

        Only ids are sorted, so one that is not on the page costs next to nothing.
        """
        if len(keys) > _MAX_SORT_KEYS:
            raise UndeterredError(f"A list can be sorted by at most {_MAX_SORT_KEYS} fields.")
        filtered = [*filters.fields_in(tree)]
        conditions = [*scope, self.condition(tree)]
        order = [term for key in keys for term in self.ordering(key)]
        tables = self.tables([*filtered, *(key.field for key in keys)])
        query = sa.select(self.id).select_from(tables).where(*conditions).order_by(*order, self.id)
        if filtered or limit is None:  # Counting apart would run the filter twice.
            every = self._connection.scalars(query).all()
            return len(every), every[offset:][:limit]
        count = sa.select(sa.func.count()).select_from(self.tables([]) if scope else self.id.table)
        total = self._connection.execute(count.where(*conditions)).scalar_one()
        page = query.limit(min(limit, total)).offset(min(offset, total))  # Either may be huge.
        return total, self._connection.scalars(page).all()

    def tables(self, fields: Sequence[Field]) -> sa.FromClause:
        return with_places(t.trials.join(t.experiments), fields)


def with_places(tables: sa.FromClause, fields: Sequence[Field]) -> sa.FromClause:
    """Join projects and workspaces only if they are read, as they cost two look-ups a row."""
    is_read = any(field in _PLACES for field in fields)
    return tables.join(t.projects).join(t.workspaces) if is_read else tables


def rows_in_order(
    connection: sa.Connection, query: "sa.Select[Any]", ids: Sequence[int], kind: type[_Row]
) -> list[_Row]:
    possible = [wanted for wanted in ids if abs(wanted) <= MAX_ID]
    found = (fetch(connection, _among_ids(query), kind, ids=some) for some in batches(possible))
    by_id = {row.id: row for rows in found for row in rows}
    if missing := set(ids) - by_id.keys():
        raise NotFoundException(f"There is no longer anything with the id {min(missing)}.")
    return [by_id[wanted] for wanted in ids]


@functools.lru_cache(maxsize=8)
def _among_ids(query: "sa.Select[Any]") -> "sa.Select[Any]":
    return query.where(query.selected_columns.id.in_(sa.bindparam("ids", expanding=True)))
