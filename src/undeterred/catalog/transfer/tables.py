"""Which rows belong to an experiment, as the schema's foreign keys tell."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.entities import experiments
from undeterred.catalog.rows import State
from undeterred.errors import UndeterredError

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
    """Yield experiments' rows by id, which for most tables is the order that they happened in."""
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


def require_idle(connection: sa.Connection, experiment_ids: Collection[int]) -> int:
    """Refuse running experiments, whose files have no consistent state. Count their attempts."""
    for experiment_id in experiment_ids:
        experiment = experiments.stored_experiment(connection, experiment_id)
        if experiment.state in (State.QUEUED, State.RUNNING):
            remedy = "Pause it, or let it end," if experiment.managed else "Let its script end"
            raise UndeterredError(f"Experiment {experiment_id} is running. {remedy} to export it.")
    count = sa.select(sa.func.count()).where(belongs(t.attempts, experiment_ids))
    return connection.execute(count).scalar_one()


def experiments_by_trial(connection: sa.Connection, ids: Collection[int]) -> dict[int, int]:
    query = sa.select(t.trials.c.id, t.trials.c.experiment_id).where(belongs(t.trials, ids))
    return dict(connection.execute(query).all())


def with_code(connection: sa.Connection, ids: Collection[int]) -> Iterable[int]:
    """Return those of the experiments that have a snapshot."""
    c = t.experiments.c
    query = sa.select(c.id).where(c.snapshot.is_not(None), belongs(t.experiments, ids))
    return connection.scalars(query)


def project_notes(connection: sa.Connection) -> Iterable[Any]:
    return connection.scalars(sa.select(t.projects.c.notes))


def insert(connection: sa.Connection, table: sa.Table, rows: list[Row]) -> None:
    if rows:
        connection.execute(table.insert(), rows)
