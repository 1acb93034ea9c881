"""What a cluster needs: where an experiment's trials run, and a token for each attempt."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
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
