"""Find trials by their hyperparameters and results."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import hparam_index
from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import experiments
from undeterred.catalog.queries import filters
from undeterred.catalog.queries.filters import Attribute, Field, Hparam, Metric, SortKey
from undeterred.catalog.queries.matching import Matcher, rows_in_order
from undeterred.catalog.results.results import SERIES_SHOWS, series_statistic
from undeterred.catalog.rows import TrialRow
from undeterred.catalog.sql import batches, has_id
from undeterred.errors import UndeterredError, suggestion
from undeterred.journal.records import SYSTEM

_HPARAM_EXISTS = sa.select(sa.exists().where(t.hparams.c.name == sa.bindparam("name")))
_SERIES_EXISTS = sa.select(
    sa.exists().where(
        t.series.c.group == sa.bindparam("group"),
        t.series.c.name == sa.bindparam("name"),
        SERIES_SHOWS,
    )
)


class TrialPage(msgspec.Struct, frozen=True):
    """A page of trials. `cells` has each column's values, with None where a trial lacks one."""

    total: int
    trials: list[TrialRow]
    cells: dict[str, list[Any]]
    warnings: list[str]


class ColumnRow(msgspec.Struct, frozen=True):
    """A column, named as filters take it. `kind` is `attribute`, `hparam` or `series`."""

    name: str
    kind: str
    trial_count: int


class Finder:
    """Finds the trials that match a filter."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def page(
        self,
        filter: str = "",
        *,
        sort_by: Sequence[str] = (),
        descending: bool = False,
        columns: Sequence[str] = (),
        experiment_id: int | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> TrialPage:
        """Some of the trials that match, and how many do. Ties go by id."""
        if min(offset, limit or 0) < 0:
            raise UndeterredError("A page's limit and offset cannot be negative.")
        tree, shown = filters.parse_filter(filter), _fields(columns)
        keys = [SortKey(field, reverse or descending) for field, reverse in _keys(sort_by)]
        scope = [] if experiment_id is None else [_within(experiment_id)]
        with self._database.reading() as connection:
            total, ids = Matcher(connection).ids(tree, scope, keys, limit, offset)
            trials = rows_in_order(connection, experiments.TRIALS, ids, TrialRow)
            named = [*filters.fields_in(tree), *(key.field for key in keys), *shown]
            cells = cells_of(connection, trials, shown) if shown else {}
            return TrialPage(total, trials, cells, warnings_about(connection, named))

    def table(self, trial_ids: Sequence[int], columns: Sequence[str] | None = None) -> TrialPage:
        """Return matching trials' cells: by default, all hyperparameters and latest results."""
        shown = None if columns is None else _fields(columns)
        with self._database.reading() as connection:
            trials = rows_in_order(connection, experiments.TRIALS, trial_ids, TrialRow)
            cells = cells_of(connection, trials, shown)
            warnings = warnings_about(connection, shown or ())
        return TrialPage(len(trials), [], cells, warnings)

    def columns(self, experiment_id: int | None = None) -> list[ColumnRow]:
        """What can be filtered on, sorted by and shown, with how many trials have each."""
        with self._database.reading() as connection:
            count = sa.select(sa.func.count()).select_from(t.trials).where(_within(experiment_id))
            trial_count = connection.execute(count).scalar_one()
            recorded = _recorded(connection, experiment_id)
        return [ColumnRow(name, "attribute", trial_count) for name in filters.ATTRIBUTES] + recorded


def _keys(sort_by: Sequence[str]) -> list[SortKey]:
    keys = [key for text in sort_by for key in filters.parse_sort(text)]
    return keys or [SortKey(Attribute("id"), descending=False)]


def _fields(columns: Sequence[str]) -> list[Field]:
    return [field for text in columns for field in filters.parse_columns(text)]


def _within(experiment_id: int | None) -> sa.ColumnElement[bool]:
    return sa.true() if experiment_id is None else has_id(t.trials.c.experiment_id, experiment_id)


def cells_of(
    connection: sa.Connection, trials: Sequence[TrialRow], fields: Sequence[Field] | None
) -> dict[str, list[Any]]:
    ids = [trial.id for trial in trials]
    found: dict[Field, dict[int, Any]] = {}
    for trial in trials:
        for name, value in hparam_index.leaves(trial.hparams):
            found.setdefault(Hparam(name), {})[trial.id] = value
    metrics = None if fields is None else [field for field in fields if isinstance(field, Metric)]
    for metric, trial_id, value in _metric_values(connection, ids, metrics):
        found.setdefault(metric, {})[trial_id] = value

    def column(field: Field) -> list[Any]:
        if isinstance(field, Attribute):
            return [_attribute(trial, field.name) for trial in trials]
        return list(map(found.get(field, {}).get, ids))

    if fields is None:
        fields = [*map(Attribute, filters.ATTRIBUTES), *sorted(found, key=_column_order)]
    return {str(field): column(field) for field in fields}


def _column_order(field: Field) -> tuple[bool, str]:
    return isinstance(field, Metric), str(field)


def _attribute(trial: TrialRow, name: str) -> Any:
    return trial.state.value if name == "state" else getattr(trial, name)


def _metric_values(
    connection: sa.Connection, ids: Sequence[int], metrics: Sequence[Metric] | None
) -> Iterator[tuple[Metric, int, float]]:
    """A query for each statistic, however many series there are."""
    c = t.series.c
    for statistic in ["last"] if metrics is None else {metric.statistic for metric in metrics}:
        query = sa.select(c.group, c.name, c.trial_id, series_statistic(statistic))
        if metrics is None:
            query = query.where(c.group != SYSTEM)
        else:
            query = query.where(c.group.in_({metric.group for metric in metrics}))
            query = query.where(c.name.in_({metric.name for metric in metrics}))
        for some in batches(ids):
            rows = connection.execute(query.where(c.trial_id.in_(some), SERIES_SHOWS))
            for group, name, trial_id, value in rows:
                yield Metric(group, name, statistic), trial_id, math.nan if value is None else value


def _recorded(connection: sa.Connection, experiment_id: int | None) -> list[ColumnRow]:
    def counted(*keys: sa.Column[str], where: sa.ColumnElement[bool]) -> sa.CursorResult[Any]:
        query = sa.select(*keys, sa.func.count().label("trials"))
        query = query.join_from(keys[0].table, t.trials).where(_within(experiment_id), where)
        return connection.execute(query.group_by(*keys).order_by(*keys))

    hparams = counted(t.hparams.c.name, where=sa.true())
    columns = [ColumnRow(str(Hparam(row.name)), "hparam", row.trials) for row in hparams]
    series = counted(t.series.c.group, t.series.c.name, where=SERIES_SHOWS)
    return columns + [ColumnRow(str(Metric(r.group, r.name)), "series", r.trials) for r in series]


def warnings_about(connection: sa.Connection, fields: Iterable[Field]) -> list[str]:
    """Warn of unknown fields. They are no errors, as a trial may yet report them."""
    unknown = [field for field in dict.fromkeys(fields) if not _exists(connection, field)]
    known = [column.name for column in _recorded(connection, None)] if unknown else []
    names = (str(Metric(f.group, f.name) if isinstance(f, Metric) else f) for f in unknown)
    return [f"No trial has {name}. {suggestion(name, known)}" for name in dict.fromkeys(names)]


def _exists(connection: sa.Connection, field: Field) -> bool:
    match field:
        case Attribute():
            return True
        case Hparam(name):
            return bool(connection.scalar(_HPARAM_EXISTS, {"name": name}))
        case Metric(group, name):
            return bool(connection.scalar(_SERIES_EXISTS, {"group": group, "name": name}))
