"""Several trials, and the table that compares them."""

from collections.abc import Iterable
from typing import Any, SupportsIndex, overload

from undeterred.catalog.queries.filters import parse_sort
from undeterred.client._arguments import names
from undeterred.client._enums import OrderBy
from undeterred.client._metrics import utc
from undeterred.client._trial import Trial
from undeterred.service.access import connect
from undeterred.service.arguments import InvalidRequest, logger, require_counts
from undeterred.system.home import Home
from undeterred.system.tables import Table, Tabular

_ORDERS = {"asc": OrderBy.ASC, "desc": OrderBy.DESC} | {order: order for order in OrderBy}


class TrialList(Tabular, list[Trial]):
    """A list of trials, which converts to a table with a row for each."""

    @overload
    def __getitem__(self, which: SupportsIndex, /) -> Trial: ...
    @overload
    def __getitem__(self, which: slice, /) -> "TrialList": ...
    def __getitem__(self, which: SupportsIndex | slice, /) -> "Trial | TrialList":
        if isinstance(which, slice):
            return TrialList(super().__getitem__(which))
        return super().__getitem__(which)

    def table(self, columns: Iterable[str] | None = None) -> Table:
        """Columns are fields, as filters name them. By default, all that any of the trials has."""
        table, warnings = self._table(columns)
        _warn(warnings)
        return table

    def _table(self, columns: Iterable[str] | None) -> tuple[Table, list[str]]:
        with connect(self[0]._home if self else Home.from_environment()) as service:
            ids = [trial.id for trial in self]
            page = service.finder.table(ids, None if columns is None else names(columns))
        for name in page.cells.keys() & {"created", "ended"}:
            page.cells[name] = [None if when is None else utc(when) for when in page.cells[name]]
        return Table(page.cells), page.warnings

    def _columns(self) -> dict[str, Any]:
        return self.table()._columns()


def find(
    home: Home,
    filter: str | None,
    sort_by: Iterable[str] | None,
    order_by: OrderBy | str | None,
    limit: int | None,
    offset: int,
) -> TrialList:
    require_counts(limit=limit, offset=offset)
    if not isinstance(sort_by, Iterable | None):
        raise InvalidRequest(f'sort_by names a field, such as "validation.loss", not {sort_by}.')
    if order_by is not None and order_by not in _ORDERS:
        raise InvalidRequest(f'order_by is "asc", "desc" or an OrderBy, not {order_by!r}.')
    keys, order = names(sort_by), None if order_by is None else _ORDERS[order_by]
    if order is OrderBy.ASC and any(key.descending for text in keys for key in parse_sort(text)):
        raise InvalidRequest("order_by is ascending, but a '-' in sort_by asks for descending.")
    with connect(home) as service:
        page = service.finder.page(
            "" if filter is None else filter,
            sort_by=keys,
            descending=order is OrderBy.DESC,
            limit=limit,
            offset=offset,
        )
    _warn(page.warnings)
    return TrialList(Trial(home, row) for row in page.trials)


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
