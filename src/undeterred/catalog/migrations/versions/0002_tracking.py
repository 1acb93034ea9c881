"""Media, artifacts and provenance, and what finding trials needs: see `hparams` and `chunks`."""

import json
import math

import sqlalchemy as sa
from alembic import op

from undeterred.catalog import hparam_index
from undeterred.catalog.series import decode_chunk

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
    for trial_id, hparams in connection.execute(sa.text("SELECT id, hparams FROM trials")).all():
        hparam_index.write(connection, trial_id, json.loads(hparams))
    read = sa.text("SELECT data FROM chunks WHERE id = :id")
    write = sa.text("UPDATE chunks SET last_value = :last WHERE id = :id")
    for chunk_id in connection.scalars(sa.text("SELECT id FROM chunks")).all():
        last = float(decode_chunk(connection.scalar(read, {"id": chunk_id})).value[-1])
        connection.execute(write, {"id": chunk_id, "last": None if math.isnan(last) else last})
