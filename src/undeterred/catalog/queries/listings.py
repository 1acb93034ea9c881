"""Pages of experiments and of trials, and the projects and labels that narrow them.

An experiment shows the hyperparameters and results of its leading trial, the first of its ranking.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import experiments as catalog
from undeterred.catalog.entities import ranking
from undeterred.catalog.queries import filters
from undeterred.catalog.queries.filters import (
    Attribute,
    Comparison,
    Field,
    Filter,
    Hparam,
    Metric,
    SortKey,
)
from undeterred.catalog.queries.finding import cells_of, warnings_about
from undeterred.catalog.queries.matching import Matcher, rows_in_order, with_places
from undeterred.catalog.results.results import SERIES_SHOWS
from undeterred.catalog.rows import ExperimentRow, State, TrialRow
from undeterred.catalog.sql import batches, has_id
from undeterred.errors import UndeterredError
from undeterred.journal.records import SYSTEM, VALIDATION

_Row = TypeVar("_Row", ExperimentRow, TrialRow)
_Condition = sa.ColumnElement[bool]

_MAX_COLUMNS = 100
# Default columns suit this many of the newest, so that sorting and paging never change them.
_SAMPLE = 50
_DEFAULT_HPARAMS, _DEFAULT_SERIES = 4, 3
# A trial class reports these beside its metrics, for its searcher.
_COUNTERS = ("batches", "epochs", "records")


@dataclass(frozen=True)
class Selection:
    """What a listing is narrowed to. One of `states` is enough, but all `labels` are needed."""

    filter: str = ""
    sort: str = ""
    columns: str | None = None
    experiment_id: int | None = None
    project_id: int | None = None
    labels: Sequence[str] = ()
    states: Sequence[State] = ()
    archived: bool | None = None


@dataclass(frozen=True)
class Entry(Generic[_Row]):
    """A row of a listing. `values` leaves out the columns that it has no value for."""

    row: _Row
    trial_id: int | None
    values: dict[str, Any]


@dataclass(frozen=True)
class Page(Generic[_Row]):
    total: int
    entries: list[Entry[_Row]]
    columns: list[str]
    warnings: list[str]


class _ExperimentMatcher(Matcher):
    """It reads an experiment's own id, state and times, as there may be no trial yet."""

    id = t.experiments.c.id

    def condition(self, tree: Filter) -> _Condition:
        compiled = super().condition(tree)
        return _as_own(tree.field, compiled) if isinstance(tree, Comparison) else compiled

    def ordering(self, key: SortKey) -> list[sa.ColumnElement[Any]]:
        return [_as_own(key.field, term) for term in super().ordering(key)]

    def tables(self, fields: Sequence[Field]) -> sa.FromClause:
        own = with_places(t.experiments, fields)
        return own if all(map(_is_own, fields)) else own.outerjoin(t.trials, _IS_LEADING)


class Listings:
    """Lists experiments and trials a page at a time."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def trials(self, selection: Selection, limit: int | None, offset: int) -> Page[TrialRow]:
        with self._database.reading() as connection:
            query = _Query(connection, Matcher(connection), selection)
            total, ids = query.ids(limit, offset)
            rows = rows_in_order(connection, catalog.TRIALS, ids, TrialRow)
            values = query.values(rows)
            return query.page(total, [Entry(row, row.id, values[row.id]) for row in rows])

    def experiments(
        self, selection: Selection, limit: int | None, offset: int
    ) -> Page[ExperimentRow]:
        with self._database.reading() as connection:
            query = _Query(connection, _ExperimentMatcher(connection), selection)
            total, ids = query.ids(limit, offset)
            rows = rows_in_order(connection, catalog.EXPERIMENTS, ids, ExperimentRow)
            leading = _leading_trials(connection, ids)
            trials = rows_in_order(connection, catalog.TRIALS, [*leading.values()], TrialRow)
            values = query.values(trials)
            entries = [
                Entry(row, trial_id, {} if trial_id is None else values[trial_id])
                for row, trial_id in zip(rows, map(leading.get, ids), strict=True)
            ]
            return query.page(total, entries)

    def labels(self) -> Counter[str]:
        """Count the experiments that have each label."""
        stored = sa.type_coerce(t.experiments.c.labels, sa.Text)
        query = sa.select(stored, _COUNT).group_by(stored).order_by(stored)
        counts: Counter[str] = Counter()
        with self._database.reading() as connection:
            for text, count in connection.execute(query):
                counts.update(dict.fromkeys(json.loads(text), count))
        return counts

    def supervised_by(self) -> dict[int, int]:
        """Running experiments' ids, by the process id of their supervisor."""
        c = t.experiments.c
        query = sa.select(c.id, c.supervisor).where(c.state == State.RUNNING, c.managed)
        with self._database.reading() as connection:
            return {by["pid"]: own for own, by in connection.execute(query) if by}


class _Query:
    def __init__(self, connection: sa.Connection, matcher: Matcher, selection: Selection) -> None:
        self._connection, self._matcher, self._selection = connection, matcher, selection
        self._tree = filters.parse_filter(selection.filter)
        self._keys = filters.parse_sort(selection.sort.strip() or "-id")
        self._scope = _scope(matcher, selection)
        self._columns = self._chosen_columns()

    def ids(self, limit: int | None, offset: int) -> tuple[int, Sequence[int]]:
        scope = [*self._scope]
        if states := tuple(state.value for state in self._selection.states):
            scope.append(self._matcher.condition(Comparison(Attribute("state"), "in", states, 0)))
        return self._matcher.ids(self._tree, scope, self._keys, limit, offset)

    def values(self, trials: list[TrialRow]) -> dict[int, dict[str, Any]]:
        cells = cells_of(self._connection, trials, self._columns)
        return {
            trial.id: {name: cell[at] for name, cell in cells.items() if cell[at] is not None}
            for at, trial in enumerate(trials)
        }

    def page(self, total: int, entries: list[Entry[_Row]]) -> Page[_Row]:
        named = [*filters.fields_in(self._tree), *(key.field for key in self._keys)]
        if self._selection.columns is not None:  # Default columns are known to exist.
            named += self._columns
        warnings = warnings_about(self._connection, named)
        return Page(total, entries, [*map(str, self._columns)], warnings)

    def _chosen_columns(self) -> list[Field]:
        if (text := self._selection.columns) is None:
            return _default_columns(self._connection, self._newest_trials())
        columns = [*dict.fromkeys(filters.parse_columns(text))] if text.strip() else []
        if len(columns) > _MAX_COLUMNS:
            raise UndeterredError(f"A list can have at most {_MAX_COLUMNS} columns.")
        if own := [str(field) for field in columns if isinstance(field, Attribute)]:
            raise UndeterredError(f"Columns are hyperparameters and series, and {own[0]} is not.")
        return columns

    def _newest_trials(self) -> Sequence[int]:
        matcher = self._matcher
        query = sa.select(matcher.id).select_from(matcher.tables([])).where(*self._scope)
        ids = self._connection.scalars(query.order_by(matcher.id.desc()).limit(_SAMPLE)).all()
        if isinstance(matcher, _ExperimentMatcher):
            return [*_leading_trials(self._connection, ids).values()]
        return ids


def _scope(matcher: Matcher, selection: Selection) -> list[_Condition]:
    c = t.experiments.c
    ids = [(c.id, selection.experiment_id), (c.project_id, selection.project_id)]
    labels = (Comparison(Attribute("labels"), "in", (label,), 0) for label in selection.labels)
    return [
        *(has_id(column, given) for column, given in ids if given is not None),
        *map(matcher.condition, labels),
        *([] if selection.archived is None else [c.archived == selection.archived]),
    ]


def _leading_trials(connection: sa.Connection, experiment_ids: Sequence[int]) -> dict[int, int]:
    query = sa.select(t.experiments.c.id, t.trials.c.id)
    query = query.join_from(t.experiments, t.trials, _IS_LEADING)
    queries = (query.where(t.experiments.c.id.in_(some)) for some in batches(experiment_ids))
    return {own: trial for each in queries for own, trial in connection.execute(each)}


def _is_own(field: Field) -> bool:
    return isinstance(field, Attribute) and field.name not in ("steps_completed", "best_validation")


def _as_own(field: Field, expression: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    def replace(element: Any, **_: Any) -> Any:
        return _OWN_COLUMNS.get(element)

    return visitors.replacement_traverse(expression, {}, replace) if _is_own(field) else expression


_COUNT = sa.func.count()
_IS_LEADING = t.trials.c.id == ranking.best_trial_id()
_OWN_COLUMNS = {
    t.trials.c.experiment_id: t.experiments.c.id,
    **{t.trials.c[name]: t.experiments.c[name] for name in ("id", "state", "created", "ended")},
}


def _default_columns(connection: sa.Connection, trial_ids: Sequence[int]) -> list[Field]:
    """Choose the few hyperparameters and series that best tell some trials apart."""
    return [*_default_series(connection, trial_ids), *_default_hparams(connection, trial_ids)]


def _default_series(connection: sa.Connection, trial_ids: Sequence[int]) -> list[Metric]:
    """What was searched for, then what most have, then validation, then what was logged first."""
    c = t.series.c
    is_validation = sa.case((c.group == VALIDATION, 1), else_=0)
    is_sought = sa.func.max(sa.case((c.name == t.experiments.c.metric, is_validation), else_=0))
    query = sa.select(c.group, c.name).select_from(t.series.join(t.trials).join(t.experiments))
    query = query.where(c.trial_id.in_(trial_ids), c.group != SYSTEM, SERIES_SHOWS)
    query = query.where(c.name.not_in(_COUNTERS))
    order = (is_sought.desc(), sa.func.count().desc(), is_validation.desc(), sa.func.min(c.id))
    query = query.group_by(c.group, c.name).order_by(*order).limit(_DEFAULT_SERIES)
    return [Metric(group, name) for group, name in connection.execute(query)]


def _default_hparams(connection: sa.Connection, trial_ids: Sequence[int]) -> list[Hparam]:
    """Those that vary, unless there is only one trial, and first those that most have."""
    c = t.hparams.c
    variety = sa.func.count(c.number.distinct()) + sa.func.count(c.text.distinct())
    query = sa.select(c.name).where(c.trial_id.in_(trial_ids)).group_by(c.name)
    query = query.having(variety >= min(len(trial_ids), 2))
    query = query.order_by(sa.func.count().desc(), variety.desc(), c.name).limit(_DEFAULT_HPARAMS)
    return [Hparam(name) for name in sorted(connection.scalars(query))]
