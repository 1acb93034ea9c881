"""Where an archive keeps files: where a store would, if it had all of them inside it."""

import dataclasses
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.rows import CheckpointState
from undeterred.catalog.transfer import tables
from undeterred.catalog.transfer.tables import Row
from undeterred.journal.records import ArtifactKind, FileDigest
from undeterred.storage import snapshot
from undeterred.system.home import IN_THE_STORE, Home

_ROOT = Home(Path())


@dataclasses.dataclass(frozen=True)
class Sealed:
    """The folder of a checkpoint or an artifact, whose files the catalog lists."""

    trial_id: int
    location: str
    name: str  # In the archive.
    files: dict[str, FileDigest]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The files of some experiments, by their names in the archive."""

    experiments: dict[int, str]
    trials: dict[int, str]
    snapshots: dict[str, str]
    checkpoints: list[Sealed]
    artifacts: list[Sealed]

    @classmethod
    def of(cls, connection: sa.Connection, ids: Collection[int]) -> "Layout":
        trials = sa.select(t.trials.c.id).where(tables.belongs(t.trials, ids))
        code = sa.select(t.experiments.c.snapshot).where(tables.belongs(t.experiments, ids))
        return cls(
            {own: str(_ROOT.experiment(own)) for own in ids},
            {own: str(_ROOT.trial(own)) for own in connection.scalars(trials)},
            {own: str(snapshot.archive(_ROOT, own)) for own in connection.scalars(code) if own},
            list(_sealed(connection, t.checkpoints, ids)),
            list(_sealed(connection, t.artifacts, ids)),
        )

    @property
    def sealed(self) -> list[Sealed]:
        return self.checkpoints + self.artifacts


def moved_inside(table: sa.Table, row: Row) -> Row:
    """The row as it is once its files, and any still to come, lie inside the store."""
    if table is t.experiments:
        return row | {"storage": IN_THE_STORE}
    if table is t.checkpoints:
        return row | {"location": f"{IN_THE_STORE}/{row['uuid']}"}
    if table is t.artifacts and not _is_reference(row):
        folder = PurePosixPath(row["location"]).name
        return row | {"location": f"{_ROOT.trial(row['trial_id'])}/artifacts/{folder}"}
    return row


def _is_reference(row: Row) -> bool:
    return row.get("kind") == ArtifactKind.REFERENCE


def _sealed(connection: sa.Connection, table: sa.Table, ids: Collection[int]) -> Iterator[Sealed]:
    for row in tables.rows_of(connection, table, ids):
        is_gone = table is t.checkpoints and (
            not row["files"] or row["state"] == CheckpointState.ERROR
        )
        if not is_gone and not _is_reference(row):
            files = msgspec.convert(row["files"], dict[str, FileDigest])
            name = moved_inside(table, row)["location"]
            yield Sealed(row["trial_id"], row["location"], name, files)
