"""The named files and objects that trials have stored."""

from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.store import records
from undeterred.store import schema as t
from undeterred.store.database import Database


class Artifacts:
    def __init__(self, database: Database) -> None:
        self._database = database


def write(connection: sa.Connection, attempt: "sa.Row[Any]", saved: records.ArtifactSaved) -> None:
    connection.execute(t.artifacts.delete().filter_by(trial_id=attempt.trial_id, name=saved.name))
    row = {**msgspec.structs.asdict(saved), "trial_id": attempt.trial_id}
    connection.execute(t.artifacts.insert(), row)
