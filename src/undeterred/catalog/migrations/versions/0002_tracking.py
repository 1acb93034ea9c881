"""Media, artifacts and provenance, and what finding trials needs: see `hparams` and `chunks`."""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
import zstandard
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("provenance", sa.Text()))
    op.add_column("experiments", sa.Column("task_type", sa.Text()))
    op.add_column("attempts", sa.Column("provenance", sa.Text()))
    op.add_column("chunks", sa.Column("last_value", sa.Double()))
    op.create_table(
        "hparams",
        _owner("trial_id", "trials.id"),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("number", sa.Double()),
        sa.Column("text", sa.Text()),
        sa.PrimaryKeyConstraint("trial_id", "name"),
    )
    op.create_table(
        "media",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        _owner("trial_id", "trials.id"),
        _owner("attempt_id", "attempts.id"),
        sa.Column("hidden", sa.Boolean(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("title", sa.Text(), nullable=False),
        sa.Column("series", sa.Text(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_media_attempt_id", "media", ["attempt_id"])
    op.create_index("ix_media_by_step", "media", ["trial_id", "title", "series", "step"])
    op.create_table(
        "artifacts",
        _owner("trial_id", "trials.id"),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("location", sa.Text(), nullable=False),
        sa.Column("files", sa.Text(), nullable=False),
        sa.Column("metadata", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("trial_id", "name"),
    )
    _fill_in(op.get_bind())
    op.create_index("ix_chunks_latest", "chunks", ["series_id", "hidden", "id", "last_value"])
    op.create_index(
        "ix_chunks_furthest", "chunks", ["attempt_id", "hidden", "max_step", "series_id"]
    )


def _owner(name: str, target: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer(), sa.ForeignKey(target, ondelete="CASCADE"), nullable=False)


def _fill_in(connection: sa.Connection) -> None:
    index = sa.table("hparams", *map(sa.column, ("trial_id", "name", "number", "text")))
    for trial_id, hparams in connection.execute(sa.text("SELECT id, hparams FROM trials")).all():
        leaves = dict(_leaves(json.loads(hparams))).items()
        if rows := [{"trial_id": trial_id, "name": k, **_indexed(v)} for k, v in leaves]:
            connection.execute(index.insert(), rows)
    read = sa.text("SELECT data FROM chunks WHERE id = :id")
    write = sa.text("UPDATE chunks SET last_value = :last WHERE id = :id")
    for chunk_id in connection.scalars(sa.text("SELECT id FROM chunks")).all():
        last = _last_value(connection.scalar(read, {"id": chunk_id}))
        connection.execute(write, {"id": chunk_id, "last": None if math.isnan(last) else last})


# The rest is frozen as the formats were at this revision, since the live code may change.


def _leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _indexed(value: Any) -> dict[str, Any]:
    if isinstance(value, int) and abs(value) >= 2**53:
        return {"number": float(str(value)), "text": str(value)}
    if isinstance(value, int | float):
        return {"number": None if math.isnan(value) else float(value), "text": None}
    return {"number": None, "text": value if isinstance(value, str | None) else json.dumps(value)}


def _last_value(chunk: bytes) -> float:
    """A chunk is its values' width, then byte planes: 16 of steps and times, and the values'."""
    width, planes = chunk[0], zstandard.decompress(chunk[1:])
    points = len(planes) // (16 + width)
    last = planes[17 * points - 1 :: points]
    return float(struct.unpack("<f" if width == 4 else "<d", last)[0])
