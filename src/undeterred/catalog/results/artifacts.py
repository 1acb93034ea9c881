"""The named files and objects that trials have stored."""

from typing import Any

import msgspec

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.rows import fetch
from undeterred.journal import records
from undeterred.journal.artifact_kinds import ArtifactKind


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
