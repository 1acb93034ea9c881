"""Check the catalog itself: its pages, its references and its chunks of points."""

import math
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
import zstandard

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.series import decode_chunk, encode_chunk
from undeterred.doctor.findings import Finding, Progress

_INVALID_INDEXES = sa.text(
    "SELECT 'the index ' || indexrelid::regclass || ' is invalid' FROM pg_index "
    "WHERE NOT indisvalid AND pg_table_is_visible(indrelid)"
)
_EXACT_SUMMARY = ("points", "min_step", "max_step", "finite_points", "min_value", "max_value")


def corruption(database: Database, *, quick: bool) -> str | None:
    """The database's first complaint about itself. It may raise `StorageError` instead."""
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


def broken_references(database: Database) -> list[Finding]:
    findings = []
    with database.reading() as connection:
        for table in t.tables.sorted_tables:
            for key in sorted(table.foreign_keys, key=lambda key: key.parent.name):
                target = key.column.table.alias()
                is_there = sa.exists().where(target.c[key.column.name] == key.parent)
                broken = sa.select(sa.func.count()).where(key.parent.is_not(None), ~is_there)
                if count := connection.scalar(broken.select_from(table)):
                    message = (
                        f"The catalog's {table.name} refer to {key.column.table.name} that it "
                        f"does not have, in {count:,} of their rows."
                    )
                    findings.append(Finding("catalog", message))
    return findings


def damaged_series(database: Database, progress: Progress) -> Iterator[Finding]:
    """A trial at a time, so that no view of the catalog is held for long."""
    with database.reading() as connection:
        trial_ids = connection.scalars(sa.select(t.trials.c.id).order_by("id")).all()
    chunks = sa.select(t.chunks, t.series.c.group, t.series.c.name).join(t.series)
    for trial_id in progress(trial_ids, "Series"):
        own = chunks.where(t.series.c.trial_id == trial_id, ~t.chunks.c.hidden)
        with database.reading() as connection:
            rows = connection.execute(own.execution_options(stream_results=True))
            damaged = [row for row in rows if not _is_sound(row)]
        for row in damaged:
            yield Finding(
                "series",
                f"The points of {row.group}/{row.name} in trial {trial_id} are damaged, from "
                f"step {row.min_step} to {row.max_step}.",
            )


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
