"""Add the rows of some experiments to another catalog, under new ids."""

import bisect
import dataclasses
import functools
import logging
from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities import experiments as catalog
from undeterred.catalog.entities import workspaces
from undeterred.catalog.transfer import tables
from undeterred.catalog.transfer.layout import moved_inside
from undeterred.catalog.transfer.tables import Row
from undeterred.errors import UndeterredError

logger = logging.getLogger(__name__)

_REFERRED_TO = {t.reports} | {
    key.column.table
    for table in tables.CARRIED
    for key in table.foreign_keys
    if key.column.primary_key
}


@dataclasses.dataclass(frozen=True)
class NewIds:
    experiments: dict[int, int]
    trials: dict[int, int]


def counterparts(source: Database, target: Database, table: sa.Table) -> dict[int, int]:
    """Map the ids of the source's rows to those of the target's rows with the same UUID."""
    query = sa.select(table.c.uuid, table.c.id)
    found: dict[int, int] = {}
    with source.reading() as theirs, target.reading() as ours:
        for rows in theirs.execute(query).partitions(500):
            old = {row.uuid: row.id for row in rows}
            same = ours.execute(query.where(table.c.uuid.in_(old)))
            found |= {old[row.uuid]: row.id for row in same}
    return found


def require_no_clash(source: sa.Connection, target: sa.Connection, ids: Collection[int]) -> None:
    """Refuse UUIDs that both have, as when two stores imported one Determined checkpoint."""
    for table in (table for table in tables.CARRIED if "uuid" in table.c):
        held = sa.select(table.c.uuid).where(tables.belongs(table, ids))
        for uuids in source.scalars(held).partitions(500):
            if clash := target.scalar(sa.select(table.c.uuid).where(table.c.uuid.in_(uuids))):
                raise UndeterredError(
                    f"Cannot import: {clash} is among the {table.name} of the archive, and also "
                    "among those of another experiment in this store."
                )


def reserve_ids(
    target: sa.Connection, experiment_ids: Collection[int], trial_ids: Collection[int]
) -> NewIds:
    """Use up ids, which are never given twice.

    Folders named after them can then be put in place before their rows exist, and if the import
    dies in between, no later trial takes one for its own.
    """
    add_experiment = functools.partial(catalog.add_experiment, target, {"name": ""}, managed=False)
    experiments = {old: add_experiment() for old in sorted(experiment_ids)}
    holder = min(experiments.values())
    trials = {
        old: catalog.add_trial(target, holder, n, {}, 0) for n, old in enumerate(sorted(trial_ids))
    }
    target.execute(
        t.experiments.delete().where(tables.belongs(t.experiments, experiments.values()))
    )
    return NewIds(experiments, trials)


def merge(source: sa.Connection, target: sa.Connection, new: NewIds) -> None:
    merger = _Merger(target, new)
    for table in tables.CARRIED:
        for batch in tables.in_batches(tables.rows_of(source, table, new.experiments)):
            merger.add(table, batch)
    _warn_of_missing_sources(target, new.experiments.values())


class _Merger:
    def __init__(self, target: sa.Connection, new: NewIds) -> None:
        self._db = target
        self._ids: defaultdict[sa.Table, dict[int, int]] = defaultdict(dict)
        self._ids.update({t.experiments: new.experiments, t.trials: new.trials})
        # By a model's new id: the numbers that it had given out, to other weights, before now.
        self._spent_versions: dict[int, int] = {}

    def add(self, table: sa.Table, rows: list[Row]) -> None:
        rows = [self._translated(table, row) for row in rows]
        if table in tables.SHARED:
            for row in rows:
                self._ids[table][row["id"]] = self._find_or_add(table, _without_id(row))
        elif table is t.model_versions:
            for row in rows:
                self._add_version(row)
        elif table in (t.experiments, t.trials):
            renumbered = [
                self._yielding(table, r | {"id": self._ids[table][r["id"]]}) for r in rows
            ]
            self._db.execute(table.insert(), renumbered)
        elif table in _REFERRED_TO:
            insert = table.insert().returning(table.c.id, sort_by_parameter_order=True)
            added = self._db.scalars(insert, [*map(_without_id, rows)])
            self._ids[table].update(zip((row["id"] for row in rows), added, strict=True))
        else:
            self._db.execute(table.insert(), [*map(_without_id, rows)])

    def _translated(self, table: sa.Table, row: Row) -> Row:
        for name, referred in _id_columns(table):
            if (new := self._ids[referred].get(row[name])) is None:
                raise UndeterredError(f"Cannot import: the {table.name} mix two experiments.")
            row[name] = new
        if table is t.search_events and row["report_id"] is not None:
            row["report_id"] = self._report_at_or_before(row["report_id"])
        if table is t.attempts:
            row["processes"] = []  # They were another store's, and are never ours to end.
        return moved_inside(table, row)

    def _report_at_or_before(self, old_id: int) -> int:
        """A search reads on from this id. Its report is gone if a later one was merged into it."""
        count = bisect.bisect_right(self._old_report_ids, old_id)
        return self._ids[t.reports][self._old_report_ids[count - 1]] if count else 0

    @functools.cached_property
    def _old_report_ids(self) -> list[int]:
        return sorted(self._ids[t.reports])

    def _find_or_add(self, table: sa.Table, row: Row) -> int:
        named = table.select().filter_by(**{name: row[name] for name in tables.SHARED[table]})
        found = self._db.execute(named).first()
        if found is None:
            insert = table.insert().returning(table.c.id)
            return int(self._db.execute(insert, self._yielding(table, row)).scalar_one())
        if table is t.projects and not row["archived"]:
            workspaces.require_open(self._db, found.id)
        if table is t.models:
            if found.created != row["created"]:  # And so not the same model, imported before.
                self._spent_versions[found.id] = found.last_version
            last = max(found.last_version, row["last_version"])
            self._db.execute(table.update().filter_by(id=found.id).values(last_version=last))
        return int(found.id)

    def _yielding(self, table: sa.Table, row: Row) -> Row:
        """Give up an optional unique value, such as a project's key, to the row that has it."""
        for column in table.c:
            if column.unique and column.nullable and (value := row[column.name]) is not None:
                holder = self._db.scalar(sa.select(table.c.name).where(column == value))
                if holder is not None:
                    message = "%r is imported without its %s %r, which %r has here."
                    logger.warning(message, row["name"], column.name, value, holder)
                    row[column.name] = None
        return row

    def _add_version(self, row: Row) -> None:
        model_id, number = row["model_id"], row["number"]
        taken = t.model_versions.select().filter_by(model_id=model_id, number=number)
        # Once one has moved to the end the later ones must too, or they would lose their order.
        if number <= self._spent_versions.get(model_id, 0) or self._db.execute(taken).first():
            c = t.models.c
            counted = (
                t.models.update().filter_by(id=model_id).values(last_version=c.last_version + 1)
            )
            name, row["number"] = self._db.execute(counted.returning(c.name, c.last_version)).one()
            self._spent_versions[model_id] = row["number"]
            logger.warning(
                "Version %d of model %r is version %d here.", number, name, row["number"]
            )
        self._db.execute(t.model_versions.insert(), row)


@functools.cache
def _id_columns(table: sa.Table) -> list[tuple[str, sa.Table]]:
    keys = table.foreign_keys
    return [(key.parent.name, key.column.table) for key in keys if key.column.primary_key]


def _without_id(row: Row) -> Row:
    return {name: value for name, value in row.items() if name != "id"}


def _warn_of_missing_sources(target: sa.Connection, ids: Collection[int]) -> None:
    c = t.experiments.c
    query = sa.select(c.id, c.source_checkpoint).where(
        tables.belongs(t.experiments, ids),
        c.ended.is_(None),
        c.source_checkpoint.is_not(None),
        ~sa.exists().where(t.checkpoints.c.uuid == c.source_checkpoint),
    )
    for experiment_id, uuid in target.execute(query):
        logger.warning(
            "Experiment %d starts its trials from checkpoint %s, which this store lacks. "
            "Import that one's experiment too before resuming it.",
            experiment_id,
            uuid,
        )
