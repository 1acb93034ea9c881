"""Ingest a trial's media, artifacts and splits. An artifact replaces one of its name."""

from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import removals
from undeterred.catalog import schema as t
from undeterred.journal import records
from undeterred.journal.records import ArtifactKind, Split

# Under a searched fraction no two trials' splits have one shape, and each would read them all.
_TRIALS_SEARCHED = 32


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
    removals.discard_artifacts(connection, *same)
    row = {**msgspec.structs.asdict(saved), "trial_id": attempt.trial_id}
    del row["automatic"]
    connection.execute(t.artifacts.insert(), row)


def shared_splits(
    connection: sa.Connection, experiment_id: int, splits: dict[str, Split]
) -> dict[str, Split]:
    """Return the experiment's first automatic splits with the shape of these, or else these.

    That is how trials share splits whose draw cannot be pinned.
    """
    c = t.splits.c
    trials = sa.select(c.trial_id).join_from(t.splits, t.trials).distinct()
    trials = trials.where(t.trials.c.experiment_id == experiment_id, c.automatic)
    for trial_id in connection.scalars(trials.order_by(c.trial_id).limit(_TRIALS_SEARCHED)).all():
        rows = connection.execute(t.splits.select().where(c.trial_id == trial_id, c.automatic))
        theirs = {row.name: msgspec.convert(row.split, Split) for row in rows}
        if _shape(theirs) == _shape(splits):
            return theirs
    return splits


def _shape(splits: dict[str, Split]) -> dict[str, object]:
    return {
        name: (split.dataset, split.dataset_length, [[*map(len, s)] for s in split.selections])
        for name, split in splits.items()
    }
