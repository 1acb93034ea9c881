"""Images, histograms, tables, confusion matrices and figures."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from undeterred.store import records
from undeterred.store import schema as t
from undeterred.store.database import Database


class Media:
    def __init__(self, database: Database) -> None:
        self._database = database


def write(
    connection: sa.Connection, attempt: "sa.Row[Any]", items: Sequence[records.Media]
) -> None:
    import msgspec

    owner = {"trial_id": attempt.trial_id, "attempt_id": attempt.id, "hidden": attempt.revoked}
    connection.execute(t.media.insert(), [{**msgspec.structs.asdict(i), **owner} for i in items])
