"""The queries with which `doctor` checks a store."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sqlalchemy as sa
import zstandard

from undeterred.catalog import leases
from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.entities.checkpoints import HAS_FILES
from undeterred.catalog.results.attachments import ArtifactRow
from undeterred.catalog.rows import CheckpointState, State
from undeterred.catalog.series import decode_chunk, encode_chunk
from undeterred.catalog.sql import fetch
from undeterred.journal.records import ArtifactKind

_INVALID_INDEXES = sa.text(
    "SELECT 'the index ' || indexrelid::regclass || ' is invalid' FROM pg_index "
    "WHERE NOT indisvalid AND pg_table_is_visible(indrelid)"
)
_EXACT_SUMMARY = ("points", "min_step", "max_step", "finite_points", "min_value", "max_value")


def corruption(database: Database, *, quick: bool) -> str | None:
    """Return the database's first complaint about itself, or raise it as a `StorageError`."""
    with database.reading() as connection:
        if connection.dialect.name == "sqlite":
            check = "quick_check" if quick else "integrity_check"
            answer: str = connection.exec_driver_sql(f"PRAGMA {check}(1)").scalar_one()
            return None if answer == "ok" else answer.splitlines()[-1]
        # PostgreSQL has no check of its own, but refuses a damaged page or value as it reads one.
        for table in () if quick else t.tables.sorted_tables:
            whole_row = sa.cast(table.table_valued(), sa.Text)
            connection.execute(sa.select(sa.func.sum(sa.func.length(whole_row))))
        complaint: str | None = connection.scalar(_INVALID_INDEXES)
        return complaint


def broken_references(connection: sa.Connection) -> Iterator[tuple[str, str, int]]:
    """Yield a table, the table that it refers to, and how many of its rows refer to nothing."""
    for table in t.tables.sorted_tables:
        for key in sorted(table.foreign_keys, key=lambda key: key.parent.name):
            target = key.column.table.alias()
            is_there = sa.exists().where(target.c[key.column.name] == key.parent)
            broken = sa.select(sa.func.count()).where(key.parent.is_not(None), ~is_there)
            if count := connection.scalar(broken.select_from(table)):
                yield table.name, key.column.table.name, count


def damaged_chunks(connection: sa.Connection, trial_id: int) -> "list[sa.Row[Any]]":
    chunks = sa.select(t.chunks, t.series.c.group, t.series.c.name).join(t.series)
    own = chunks.where(t.series.c.trial_id == trial_id, ~t.chunks.c.hidden)
    rows = connection.execute(own.execution_options(stream_results=True))
    return [row for row in rows if not _is_sound(row)]


def _is_sound(chunk: "sa.Row[Any]") -> bool:
    """A chunk has no checksum, but its points must come to its summary."""
    try:
        summary = encode_chunk(decode_chunk(chunk.data))
    except (zstandard.ZstdError, ValueError, TypeError, IndexError, MemoryError):
        return False
    if any(summary[name] != getattr(chunk, name) for name in _EXACT_SUMMARY):
        return False
    # Another NumPy may add in another order.
    largest = max(abs(chunk.min_value or 0), abs(chunk.max_value or 0))
    return not math.isfinite(total := summary["sum_value"]) or math.isclose(
        total, chunk.sum_value or 0, abs_tol=largest * chunk.points * 1e-12
    )


def trial_ids(connection: sa.Connection) -> Sequence[int]:
    return connection.scalars(sa.select(t.trials.c.id).order_by("id")).all()


def experiments(connection: sa.Connection) -> Sequence[Any]:
    """Return each experiment's id, UUID, snapshot and storage, in the order of their ids."""
    query = sa.select(*t.experiments.c["id", "uuid", "snapshot", "storage"])
    return connection.execute(query.order_by("id")).all()


def supervisors(connection: sa.Connection) -> Sequence[Any]:
    """Return the id and the supervisor of each managed experiment that shows as running."""
    query = sa.select(*t.experiments.c["id", "supervisor"]).order_by("id")
    return connection.execute(query.filter_by(state=State.RUNNING, managed=True)).all()


def open_attempts(connection: sa.Connection) -> Sequence[Any]:
    """Return the attempts that have not ended, with the processes that should be running them."""
    query = sa.select(
        *t.attempts.c["trial_id", "processes"],
        *t.experiments.c["managed", "supervisor"],
        t.leases.c.server,
    ).select_from(t.attempts.join(t.trials).join(t.experiments).outerjoin(t.leases))
    query = query.where(t.attempts.c.ended.is_(None)).order_by(t.attempts.c.trial_id)
    return connection.execute(query).all()


def has_ended(connection: sa.Connection, attempt_id: int) -> bool:
    return connection.scalar(sa.select(t.attempts.c.ended).filter_by(id=attempt_id)) is not None


def trials_that_may_deliver(connection: sa.Connection, writing: Collection[str]) -> Sequence[int]:
    """Return the trials with an unsettled lease, or an attempt whose UUID is among `writing`."""
    may_deliver = t.attempts.c.uuid.in_(writing) | leases.IS_UNSETTLED
    return connection.scalars(sa.select(t.attempts.c.trial_id).where(may_deliver)).all()


def locations_in_use(connection: sa.Connection) -> Iterator[str]:
    for query in (
        sa.select(t.checkpoints.c.location).where(t.checkpoints.c.state != CheckpointState.DELETED),
        sa.select(t.artifacts.c.location),
        sa.select(t.removals.c.location),
        sa.select(t.experiments.c.storage),
    ):
        yield from connection.scalars(query)


def stored_checkpoints(connection: sa.Connection) -> Sequence[str]:
    query = sa.select(t.checkpoints.c.uuid).where(HAS_FILES).order_by(t.checkpoints.c.id)
    return connection.scalars(query).all()


def stored_artifacts(connection: sa.Connection) -> list[ArtifactRow]:
    query = t.artifacts.select().where(t.artifacts.c.kind != ArtifactKind.REFERENCE)
    return fetch(connection, query.order_by("trial_id", "name"), ArtifactRow)


def holders_of_code(connection: sa.Connection, snapshot: str) -> tuple[list[int], list[str]]:
    """Return the trials that were given a snapshot, and the locations of their checkpoints."""
    trials = sa.select(t.trials.c.id).join(t.experiments)
    trials = trials.where(t.experiments.c.snapshot == snapshot)
    c = t.checkpoints.c
    saved = sa.select(c.location).where(c.trial_id.in_(trials), HAS_FILES)
    return [*connection.scalars(trials)], [*connection.scalars(saved)]
