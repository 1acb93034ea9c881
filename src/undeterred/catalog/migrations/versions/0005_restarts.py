"""What a restart needs: where checkpoints cut the journal, and how processes exited."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_COLUMNS: dict[str, dict[str, Any]] = {
    "attempts": {"outcome_machine": sa.Text, "exits": sa.Text, "bookmark": sa.Text},
    "checkpoints": {"by_script": sa.Boolean, "section": sa.Integer, "step_counts": sa.Text},
    "chunks": {"sections": sa.Text},
    "reports": {"section": sa.Integer},
    "media": {"section": sa.Integer},
}


def upgrade() -> None:
    for table, columns in _COLUMNS.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind()))
