"""The named files and objects that trials have stored."""

from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.store import schema as t
from undeterred.store.engine.database import Database
from undeterred.store.intake import records
from undeterred.store.places import removals
from undeterred.store.reading.artifact_kinds import ArtifactKind
from undeterred.store.rows import fetch


class ArtifactRow(msgspec.Struct, frozen=True):
    trial_id: int
    name: str
    kind: ArtifactKind
    time: float
    location: str
    files: dict[str, records.FileDigest]
    metadata: dict[str, Any]


class Artifacts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of_trial(self, trial_id: int) -> list[ArtifactRow]:
        """In the order of their names."""
        query = t.artifacts.select().filter_by(trial_id=trial_id).order_by(t.artifacts.c.name)
        with self._database.reading() as connection:
            return fetch(connection, query, ArtifactRow)

    def find(self, trial_id: int, name: str) -> ArtifactRow | None:
        query = t.artifacts.select().filter_by(trial_id=trial_id, name=name)
        with self._database.reading() as connection:
            return next(iter(fetch(connection, query, ArtifactRow)), None)


def write(connection: sa.Connection, attempt: "sa.Row[Any]", saved: records.ArtifactSaved) -> None:
    if attempt.revoked:
        if saved.kind != ArtifactKind.REFERENCE:
            removals.schedule_locations(connection, [saved.location])
        return
    c = t.artifacts.c
    same = (c.trial_id == attempt.trial_id, c.name == saved.name)
    has_a_copy = sa.exists().where(*same, c.kind != ArtifactKind.REFERENCE)
    if saved.automatic and connection.scalar(sa.select(has_a_copy)):
        return
    discard(connection, *same)
    row = {**msgspec.structs.asdict(saved), "trial_id": attempt.trial_id}
    del row["automatic"]
    connection.execute(t.artifacts.insert(), row)


def discard(connection: sa.Connection, *among: sa.ColumnElement[bool]) -> None:
    """Drop artifacts, and schedule the removal of the files that are the store's own."""
    c = t.artifacts.c
    dropped = connection.execute(t.artifacts.delete().where(*among).returning(c.kind, c.location))
    owned = [row.location for row in dropped if row.kind != ArtifactKind.REFERENCE]
    removals.schedule_locations(connection, owned)
