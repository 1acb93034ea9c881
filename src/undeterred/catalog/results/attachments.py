"""Read trials' artifacts, and their media: images, histograms, tables, matrices and figures."""

from typing import Any

import msgspec
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.database.base import Database
from undeterred.catalog.sql import as_dicts, fetch
from undeterred.errors import NotFoundException
from undeterred.journal import records
from undeterred.journal.records import ArtifactKind, MediaKind


class ArtifactRow(msgspec.Struct, frozen=True):
    trial_id: int
    name: str
    kind: ArtifactKind
    time: float
    location: str
    files: dict[str, records.FileDigest]
    metadata: dict[str, Any]


class Artifacts:
    """Reads the rows of the files and objects that trials have stored."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def of_trial(self, trial_id: int) -> list[ArtifactRow]:
        """Return a trial's artifacts, in the order of their names."""
        query = t.artifacts.select().filter_by(trial_id=trial_id).order_by(t.artifacts.c.name)
        with self._database.reading() as connection:
            return fetch(connection, query, ArtifactRow)

    def find(self, trial_id: int, name: str) -> ArtifactRow | None:
        query = t.artifacts.select().filter_by(trial_id=trial_id, name=name)
        with self._database.reading() as connection:
            return next(iter(fetch(connection, query, ArtifactRow)), None)


class MediaRow(msgspec.Struct, frozen=True):
    """An item without its contents, which `Media.data` gives."""

    id: int
    trial_id: int
    kind: MediaKind
    title: str
    series: str
    step: int
    time: float
    size: int


_SHOWN = sa.select(
    *(t.media.c[name] for name in MediaRow.__struct_fields__ if name != "size"),
    sa.func.length(t.media.c.data).label("size"),  # Known from the row's header alone.
).where(~t.media.c.hidden)


class Media:
    """Reads the media that trials have logged."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def of_trial(self, trial_id: int) -> list[MediaRow]:
        """Return a trial's media by title, series and step, and then in the order logged."""
        c = t.media.c
        query = _SHOWN.where(c.trial_id == trial_id).order_by(c.title, c.series, c.step, c.id)
        with self._database.reading() as connection:
            return fetch(connection, query, MediaRow)

    def latest(
        self, trial_id: int, kinds: list[MediaKind], title: str, series: str, step: int | None
    ) -> MediaRow | None:
        """Return the last item to be logged, at `step` if that is given."""
        c = t.media.c
        query = _SHOWN.where(
            c.trial_id == trial_id, c.title == title, c.series == series, c.kind.in_(kinds)
        )
        if step is not None:
            query = query.where(c.step == step)
        with self._database.reading() as connection:
            found = fetch(connection, query.order_by(c.id.desc()).limit(1), MediaRow)
        return found[0] if found else None

    def data(self, media_id: int) -> bytes:
        query = sa.select(t.media.c.trial_id, t.media.c.data).filter_by(id=media_id)
        with self._database.reading() as connection:
            found = as_dicts(connection.execute(query))
        if not found:
            raise NotFoundException(f"There is no media item {media_id}.")
        return bytes(found[0]["data"])
