"""Lists of experiments and trials, what narrows them, and the machine's slots."""

import datetime
import io
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Query
from starlette.responses import Response

from undeterred.catalog.queries.listings import Entry, Listings, Selection
from undeterred.catalog.rows import State
from undeterred.orchestration.host.machine import Machine
from undeterred.server.responses import as_download
from undeterred.server.routing import CurrentStore, Routes, UnrefreshedStore
from undeterred.system.tables import write_csv

routes = Routes("listings")


class _Listed(msgspec.Struct):
    id: int
    name: str
    state: State
    workspace: str
    project: str
    labels: list[str]
    user: str
    created: float
    ended: float | None
    progress: float
    best_validation: float | None
    values: dict[str, Any]


class ListedExperiment(_Listed):
    """`values` has the columns of trial `trial_id`: the first of its ranking."""

    description: str
    managed: bool
    archived: bool
    metric: str | None
    trial_count: int
    trial_id: int | None


class ListedTrial(_Listed):
    """`values` has each of the columns that the trial has a value for."""

    experiment_id: int
    steps_completed: int
    restarts: int
    best_validation: float | None


class ExperimentList(msgspec.Struct):
    """A page of the `total` that match. `warnings` names the fields that no trial has."""

    total: int
    experiments: list[ListedExperiment]
    columns: list[str]
    warnings: list[str]


class TrialList(msgspec.Struct):
    """A page of the `total` that match. `warnings` names the fields that no trial has."""

    total: int
    trials: list[ListedTrial]
    columns: list[str]
    warnings: list[str]


class Column(msgspec.Struct):
    """A `hparam` or a `series`, named as filters name it."""

    name: str
    kind: str
    trial_count: int


class ColumnList(msgspec.Struct):
    """Those that most trials have, of the `total` that match."""

    total: int
    columns: list[Column]


class Project(msgspec.Struct):
    """A folder of experiments, within a workspace."""

    id: int
    workspace: str
    name: str
    archived: bool
    experiment_count: int


class Label(msgspec.Struct):
    """A label, or tag, that experiments have."""

    name: str
    experiment_count: int


class SlotUse(msgspec.Struct):
    """`state` is `free`, `held`, `used outside` or, with no slot, `waiting`.

    `amount` counts slots. `experiment_id` is set for an experiment of this store.
    """

    slot: str | None
    state: str
    amount: float | None
    user: str | None
    purpose: str | None
    experiment_id: int | None


_Kind = TypeVar("_Kind", bound=_Listed)
_Limit = Annotated[int, Query(ge=0, le=1000)]
_Offset = Annotated[int, Query(ge=0, lt=2**31)]


async def _selection(
    *,
    filter: Annotated[str, Query(description="In the language of `find_trials`.")] = "",
    sort: Annotated[str, Query(description="Fields with commas; `-` reverses one.")] = "",
    columns: Annotated[
        str | None, Query(description="Hyperparameters and series, with commas. Default: a few.")
    ] = None,
    experiment_id: int | None = None,
    project_id: int | None = None,
    label: Annotated[tuple[str, ...], Query(max_length=20, description="All of these.")] = (),
    state: Annotated[tuple[State, ...], Query(max_length=20, description="Any of these.")] = (),
    archived: Annotated[bool | None, Query(description="Default: either.")] = None,
) -> Selection:
    return Selection(filter, sort, columns, experiment_id, project_id, label, state, archived)


_Selected = Annotated[Selection, Depends(_selection)]


@routes.get("/experiments")
def list_experiments(
    store: CurrentStore, selection: _Selected, limit: _Limit = 50, offset: _Offset = 0
) -> ExperimentList:
    """Newest first. Hyperparameters, series and steps are those of each one's leading trial."""
    page = Listings(store.database).experiments(selection, limit, offset)
    return ExperimentList(
        page.total, [*map(_experiment, page.entries)], page.columns, page.warnings
    )


@routes.get("/experiments.csv")
def download_experiments(store: CurrentStore, selection: _Selected) -> Response:
    """All that match."""
    page = Listings(store.database).experiments(selection, None, 0)
    return _as_csv("experiments", ListedExperiment, [*map(_experiment, page.entries)], page.columns)


@routes.get("/trials")
def list_trials(
    store: CurrentStore, selection: _Selected, limit: _Limit = 50, offset: _Offset = 0
) -> TrialList:
    """Newest first."""
    page = Listings(store.database).trials(selection, limit, offset)
    return TrialList(page.total, [*map(_trial, page.entries)], page.columns, page.warnings)


@routes.get("/trials.csv")
def download_trials(store: CurrentStore, selection: _Selected) -> Response:
    """All that match."""
    page = Listings(store.database).trials(selection, None, 0)
    return _as_csv("trials", ListedTrial, [*map(_trial, page.entries)], page.columns)


@routes.get("/columns")
def list_columns(
    store: CurrentStore, experiment_id: int | None = None, search: str = "", limit: _Limit = 200
) -> ColumnList:
    """The hyperparameters and series whose names contain `search`, in any case."""
    found = [
        Column(column.name, column.kind, column.trial_count)
        for column in store.finder.columns(experiment_id)
        if column.kind != "attribute" and search.casefold() in column.name.casefold()
    ]
    return ColumnList(len(found), sorted(found, key=lambda column: -column.trial_count)[:limit])


@routes.get("/projects")
def list_projects(store: UnrefreshedStore) -> list[Project]:
    """Those of every workspace."""
    rows = [row for w in store.workspaces.all() for row in store.workspaces.projects(w.name)]
    return msgspec.convert(rows, list[Project], from_attributes=True)


@routes.get("/labels")
def list_labels(store: CurrentStore, limit: _Limit = 200) -> list[Label]:
    """The most used first."""
    return [Label(*counted) for counted in Listings(store.database).labels().most_common(limit)]


@routes.get("/slots")
def list_slots(store: CurrentStore) -> list[SlotUse]:
    """Each slot of the server's machine, once for each holder, and then the queue in its order."""
    own = Listings(store.database).supervised_by()
    return [
        SlotUse(r["slot"], r["state"], r["amount"], r["user"], r["for"], own.get(r["pid"]))
        for r in Machine.detect().occupancy()
    ]


def _experiment(entry: Entry[Any]) -> ListedExperiment:
    return _listed(ListedExperiment, entry, user=entry.row.username, trial_id=entry.trial_id)


def _trial(entry: Entry[Any]) -> ListedTrial:
    return _listed(ListedTrial, entry)


def _listed(kind: type[_Kind], entry: Entry[Any], **more: Any) -> _Kind:
    known = {**msgspec.structs.asdict(entry.row), "values": entry.values, **more}
    return kind(**{name: known[name] for name in kind.__struct_fields__})


def _as_csv(name: str, kind: type[_Kind], items: list[_Kind], columns: Sequence[str]) -> Response:
    def cell(item: _Listed, field: str) -> Any:
        value = getattr(item, field)
        if field in ("created", "ended") and value is not None:
            return datetime.datetime.fromtimestamp(value, datetime.timezone.utc)
        return value.value if isinstance(value, State) else value

    fields, text = [field for field in kind.__struct_fields__ if field != "values"], io.StringIO()
    rows = ([*(cell(item, f) for f in fields), *map(item.values.get, columns)] for item in items)
    write_csv(text, [*fields, *columns], rows)
    return Response(text.getvalue(), media_type="text/csv", headers=as_download(f"{name}.csv"))
