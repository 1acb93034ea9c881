"""Put a trial's media and artifacts into the catalog. An artifact replaces one of its name."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import removals
from undeterred.catalog import schema as t
from undeterred.journal import records
from undeterred.journal.artifact_kinds import ArtifactKind


def add_media(
    connection: sa.Connection, attempt: "sa.Row[Any]", items: Sequence[tuple[int, records.Media]]
) -> None:
    """Store media, each of which comes with its section."""
    owner = {"trial_id": attempt.trial_id, "attempt_id": attempt.id, "hidden": attempt.revoked}
    rows = [{**msgspec.structs.asdict(item), **owner, "section": n} for n, item in items]
    connection.execute(t.media.insert(), rows)


def add_artifact(
    connection: sa.Connection, attempt: "sa.Row[Any]", saved: records.ArtifactSaved
) -> None:
    if attempt.revoked:
        if saved.kind != ArtifactKind.REFERENCE:
            removals.schedule_locations(connection, [saved.location])
        return
    c = t.artifacts.c
    same = (c.trial_id == attempt.trial_id, c.name == saved.name)
    has_a_copy = sa.exists().where(*same, c.kind != ArtifactKind.REFERENCE)
    if saved.automatic and connection.scalar(sa.select(has_a_copy)):
        return
    discard_artifacts(connection, *same)
    row = {**msgspec.structs.asdict(saved), "trial_id": attempt.trial_id}
    del row["automatic"]
    connection.execute(t.artifacts.insert(), row)


def discard_artifacts(connection: sa.Connection, *among: sa.ColumnElement[bool]) -> None:
    """Drop artifacts, and schedule the removal of the files that are the store's own."""
    c = t.artifacts.c
    dropped = connection.execute(t.artifacts.delete().where(*among).returning(c.kind, c.location))
    owned = [row.location for row in dropped if row.kind != ArtifactKind.REFERENCE]
    removals.schedule_locations(connection, owned)
