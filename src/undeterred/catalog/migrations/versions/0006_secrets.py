"""Tell the experiments that were stored without their secrets from those that came before."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("experiments", sa.Column("masked", sa.Boolean()))
