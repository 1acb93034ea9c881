"""What a cluster needs: where an experiment's trials run, and a token for each attempt."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_COUNTS = {"experiments": ["slots", "planned_trials"], "trials": ["threads"], "logs": ["rank"]}


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":  # Where INTEGER has only 32 bits.
        for table, columns in _COUNTS.items():
            for column in columns:
                op.alter_column(table, column, type_=sa.BigInteger())
    op.add_column("experiments", sa.Column("executor", sa.Text()))
    op.create_table(
        "attempt_tokens",
        sa.Column(
            "attempt_id",
            sa.Integer(),
            sa.ForeignKey("attempts.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sa.Column("sha256", sa.Text(), nullable=False, unique=True),
    )
