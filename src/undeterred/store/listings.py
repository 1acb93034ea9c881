"""Pages of experiments and of trials, and the projects and labels that narrow them.

An experiment's hyperparameters and results are those of its leading trial: the best by its search
metric or, failing that, the newest.
"""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from undeterred.errors import UndeterredError
from undeterred.store import catalog, default_columns, filter_sql, filters
from undeterred.store import schema as t
from undeterred.store.database import Database
from undeterred.store.filters import Attribute, Comparison, Field, Filter, SortKey
from undeterred.store.finding import Finder
from undeterred.store.rows import ExperimentRow, State, TrialRow, batches, fetch, has_id

_Row = TypeVar("_Row", ExperimentRow, TrialRow)
_Condition = sa.ColumnElement[bool]

_MAX_SORT_KEYS = 8
_MAX_COLUMNS = 100
# Default columns suit this many of the newest, so that sorting and paging never change them.
_SAMPLE = 50


@dataclass(frozen=True)
class Selection:
    """Each part narrows it. One of `states` is enough, but all `labels` are needed."""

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
    """`values` leaves out the columns that it has no value for."""

    row: _Row
    trial_id: int | None
    values: dict[str, Any]


@dataclass(frozen=True)
class Page(Generic[_Row]):
    total: int
    entries: list[Entry[_Row]]
    columns: list[str]
    warnings: list[str]


class _Trials(filter_sql.Compiler):
    """How the filter language reads a trial."""

    id: sa.Column[int] = t.trials.c.id

    def ordering(self, key: SortKey) -> list[sa.ColumnElement[Any]]:
        return filter_sql.ordering(key)

    def tables(self, fields: Sequence[Field]) -> sa.FromClause:
        return catalog.TRIALS_IN_PROJECTS


class _Experiments(_Trials):
    """The same, but with an experiment's own id, state and times, as it may have no trial yet."""

    id = t.experiments.c.id

    def condition(self, tree: Filter) -> _Condition:
        compiled = super().condition(tree)
        return _as_own(tree.field, compiled) if isinstance(tree, Comparison) else compiled

    def ordering(self, key: SortKey) -> list[sa.ColumnElement[Any]]:
        return [_as_own(key.field, term) for term in super().ordering(key)]

    def tables(self, fields: Sequence[Field]) -> sa.FromClause:
        own = t.experiments.join(t.projects).join(t.workspaces)
        return own if all(map(_is_own, fields)) else own.outerjoin(t.trials, _IS_LEADING)


class Listings:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._finder = Finder(database)

    def trials(self, selection: Selection, limit: int | None, offset: int) -> Page[TrialRow]:
        with self._database.reading() as connection:
            query = _Query(connection, _Trials(connection), selection)
            total, ids = query.ids(limit, offset)
            rows = _rows(connection, catalog.TRIALS, t.trials.c.id, ids, TrialRow)
            columns = query.columns()
        values = self._values(rows, columns)
        entries = [Entry(row, row.id, values[row.id]) for row in rows]
        return Page(total, entries, [*map(str, columns)], self._warnings([*query.fields, *columns]))

    def experiments(
        self, selection: Selection, limit: int | None, offset: int
    ) -> Page[ExperimentRow]:
        with self._database.reading() as connection:
            query = _Query(connection, _Experiments(connection), selection)
            total, ids = query.ids(limit, offset)
            rows = _rows(connection, catalog._EXPERIMENTS, t.experiments.c.id, ids, ExperimentRow)
            leading = _leading_trials(connection, ids)
            trials = _rows(connection, catalog.TRIALS, t.trials.c.id, [*leading.values()], TrialRow)
            columns = query.columns()
        values = self._values(trials, columns)
        entries = [
            Entry(row, trial_id, {} if trial_id is None else values[trial_id])
            for row, trial_id in zip(rows, map(leading.get, ids), strict=True)
        ]
        return Page(total, entries, [*map(str, columns)], self._warnings([*query.fields, *columns]))

    def labels(self) -> Counter[str]:
        """How many experiments have each."""
        stored = sa.type_coerce(t.experiments.c.labels, sa.Text)
        counts: Counter[str] = Counter()
        with self._database.reading() as connection:
            for text, count in connection.execute(sa.select(stored, _COUNT).group_by(stored)):
                counts.update(dict.fromkeys(json.loads(text), count))
        return counts

    def supervised_by(self) -> dict[int, int]:
        """Running experiments' ids, by the process id of their supervisor."""
        c = t.experiments.c
        query = sa.select(c.id, c.supervisor).where(c.state == State.RUNNING, c.managed)
        with self._database.reading() as connection:
            return {by["pid"]: own for own, by in connection.execute(query) if by}

    def _values(self, trials: list[TrialRow], columns: list[Field]) -> dict[int, dict[str, Any]]:
        cells = self._finder.table(trials, [*map(str, columns)]).cells
        return {
            trial.id: {name: cell[at] for name, cell in cells.items() if cell[at] is not None}
            for at, trial in enumerate(trials)
        }

    def _warnings(self, fields: list[Field]) -> list[str]:
        return self._finder.table([], [*map(str, fields)]).warnings


class _Query:
    def __init__(self, connection: sa.Connection, subject: _Trials, selection: Selection) -> None:
        self._connection, self._subject, self._selection = connection, subject, selection
        self._tree = filters.parse_filter(selection.filter)
        self._keys = filters.parse_sort(selection.sort.strip() or "-id")
        if len(self._keys) > _MAX_SORT_KEYS:
            raise UndeterredError(f"A list can be sorted by at most {_MAX_SORT_KEYS} fields.")
        self._scope = _scope(subject, selection)
        self.fields = [*filters.fields_in(self._tree), *(key.field for key in self._keys)]

    def ids(self, limit: int | None, offset: int) -> tuple[int, Sequence[int]]:
        """How many match, and a page of them. Ties go by id."""
        subject, states = self._subject, tuple(state.value for state in self._selection.states)
        conditions = [*self._scope, subject.condition(self._tree)]
        if states:
            conditions.append(subject.condition(Comparison(Attribute("state"), "in", states, 0)))
        count = sa.select(_COUNT).select_from(subject.tables([*filters.fields_in(self._tree)]))
        order = [term for key in self._keys for term in subject.ordering(key)]
        page = sa.select(subject.id).select_from(subject.tables(self.fields)).where(*conditions)
        page = page.order_by(*order, subject.id).limit(limit).offset(offset)
        total = self._connection.execute(count.where(*conditions)).scalar_one()
        return total, self._connection.scalars(page).all()

    def columns(self) -> list[Field]:
        if (text := self._selection.columns) is None:
            return default_columns.choose(self._connection, self._newest_trials())
        columns = [*dict.fromkeys(filters.parse_columns(text))] if text.strip() else []
        if len(columns) > _MAX_COLUMNS:
            raise UndeterredError(f"A list can have at most {_MAX_COLUMNS} columns.")
        if own := [str(field) for field in columns if isinstance(field, Attribute)]:
            raise UndeterredError(f"Columns are hyperparameters and series, and {own[0]} is not.")
        return columns

    def _newest_trials(self) -> Sequence[int]:
        subject = self._subject
        query = sa.select(subject.id).select_from(subject.tables([])).where(*self._scope)
        ids = self._connection.scalars(query.order_by(subject.id.desc()).limit(_SAMPLE)).all()
        if isinstance(subject, _Experiments):
            return [*_leading_trials(self._connection, ids).values()]
        return ids


def _scope(subject: _Trials, selection: Selection) -> list[_Condition]:
    c = t.experiments.c
    ids = [(c.id, selection.experiment_id), (c.project_id, selection.project_id)]
    labels = (Comparison(Attribute("labels"), "in", (label,), 0) for label in selection.labels)
    return [
        *(has_id(column, given) for column, given in ids if given is not None),
        *map(subject.condition, labels),
        *([] if selection.archived is None else [c.archived == selection.archived]),
    ]


def _rows(
    connection: sa.Connection,
    query: "sa.Select[Any]",
    key: sa.Column[int],
    ids: Sequence[int],
    kind: type[_Row],
) -> list[_Row]:
    queries = (query.where(key.in_(some)) for some in batches(ids))
    by_id = {row.id: row for each in queries for row in fetch(connection, each, kind)}
    return [by_id[wanted] for wanted in ids]


def _leading_trials(connection: sa.Connection, experiment_ids: Sequence[int]) -> dict[int, int]:
    query = sa.select(t.experiments.c.id, t.trials.c.id)
    query = query.join_from(t.experiments, t.trials, _IS_LEADING)
    queries = (query.where(t.experiments.c.id.in_(some)) for some in batches(experiment_ids))
    return {own: trial for each in queries for own, trial in connection.execute(each)}


def _leading_trial() -> sa.ColumnElement[int]:
    reports, trials = t.reports.c, t.trials.alias().c
    best = sa.select(reports.trial_id).where(reports.experiment_id == t.experiments.c.id)
    best = best.where(reports.score.is_not(None), ~reports.hidden).order_by(reports.score).limit(1)
    newest = sa.select(trials.id).where(trials.experiment_id == t.experiments.c.id)
    newest = newest.order_by(trials.number.desc()).limit(1)
    return sa.func.coalesce(*(q.correlate(t.experiments).scalar_subquery() for q in (best, newest)))


def _is_own(field: Field) -> bool:
    return isinstance(field, Attribute) and field.name != "steps_completed"


def _as_own(field: Field, expression: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    def replace(element: Any, **_: Any) -> Any:
        return _OWN_COLUMNS.get(element)

    return visitors.replacement_traverse(expression, {}, replace) if _is_own(field) else expression


_COUNT = sa.func.count()
_IS_LEADING = t.trials.c.id == _leading_trial()
_OWN_COLUMNS = {
    t.trials.c.experiment_id: t.experiments.c.id,
    **{t.trials.c[name]: t.experiments.c[name] for name in ("id", "state", "created", "ended")},
}
