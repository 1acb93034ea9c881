"""What a server needs: users and their tokens, remote writers' leases, and what it supervises."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "users",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False, unique=True),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "tokens",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("user_id", sa.Integer(), _owned_by("users.id"), nullable=False, index=True),
        sa.Column("parent_id", sa.Integer(), _owned_by("tokens.id"), index=True),
        sa.Column("sha256", sa.Text(), nullable=False, unique=True),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("created", sa.Double(), nullable=False),
        sa.Column("used", sa.Double()),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "leases",
        sa.Column("attempt_id", sa.Integer(), _owned_by("attempts.id"), primary_key=True),
        sa.Column("expires", sa.Double()),
        sa.Column("username", sa.Text()),
        sa.Column("server", sa.Text()),
    )
    op.create_table(
        "served_experiments",
        sa.Column("experiment_id", sa.Integer(), _owned_by("experiments.id"), primary_key=True),
    )


def _owned_by(target: str) -> sa.ForeignKey:
    return sa.ForeignKey(target, ondelete="CASCADE")
