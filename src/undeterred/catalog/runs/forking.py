"""Copy a trial as it was at one of its checkpoints, into an experiment of its own.

The copy looks like a trial that was paused there, after one attempt. So resuming it needs nothing
new, and it shares no row or file with its original but the code's snapshot. Its copy of the
checkpoint is its experiment's source, which retention spares, so that it can be reproduced.
"""

import contextlib
import os
import shutil
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa

from undeterred.catalog import schema as t
from undeterred.catalog.entities import checkpoints, experiments
from undeterred.catalog.ingestion import rollback
from undeterred.catalog.ingestion.sections import Bookmark, Cut
from undeterred.catalog.rows import CheckpointRow, CheckpointState, State
from undeterred.catalog.sql import batches
from undeterred.catalog.store import Store
from undeterred.errors import CheckpointNotFound, StorageError
from undeterred.journal.records import SYSTEM, FileDigest, Outcome
from undeterred.storage import code_copies, files, locations
from undeterred.storage.backend import Lost, StorageBackend, StoredFile
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.system.permissions import import_lock

KEY = "fork"  # In its provenance.


def copy_trial(
    store: Store,
    source: CheckpointRow,
    hparams: Mapping[str, Any],
    config: Mapping[str, Any],
    **columns: Any,
) -> int:
    """Add a paused experiment and return the id of its trial. `columns` are the experiment's."""
    name = str(uuid.uuid4())
    location = f"{columns['storage']}/{name}"
    with _copied(store.home, source, location) as sealed, store.database.writing() as connection:
        checkpoints.find(connection, source.uuid)  # Its experiment may have been deleted since.
        original = connection.execute(t.trials.select().filter_by(id=source.trial_id)).one()
        experiment_id = experiments.add_experiment(
            connection, config, managed=True, source_checkpoint=name, **columns
        )
        kept = {"threads": original.threads, "metadata": original.metadata}
        paused = {"state": State.PAUSED, "continued_from": name}
        trial_id = experiments.add_trial(
            connection, experiment_id, 0, hparams, original.seed, **kept, **paused
        )
        owner = {"trial_id": trial_id, "attempt_id": _add_attempt(connection, source, trial_id)}
        saved = {"uuid": name, "location": location, "files": sealed, "hidden": False}
        _copy(connection, t.checkpoints, [t.checkpoints.c.uuid == source.uuid], **owner, **saved)
        _copy_results(connection, source, experiment_id, **owner)
    if code := columns.get("snapshot"):
        code_copies.share_checkpoint(store.home, code, store.home.locate(location))
    return trial_id


def _add_attempt(connection: sa.Connection, source: CheckpointRow, trial_id: int) -> int:
    """It stands for all that the original did up to the checkpoint."""
    writer = t.attempts.select().filter_by(trial_id=source.trial_id, number=source.attempt)
    original, now = connection.execute(writer).one(), time.time()
    row = {
        "uuid": str(uuid.uuid4()),
        "trial_id": trial_id,
        "number": 1,
        "packages": original.packages,
        "provenance": original.provenance,
        "outcome": Outcome.PREEMPTED,
        "started": now,
        "ended": now,
    }
    return int(connection.execute(t.attempts.insert().returning(t.attempts.c.id), row).scalar_one())


def _copy_results(
    connection: sa.Connection,
    source: CheckpointRow,
    experiment_id: int,
    trial_id: int,
    attempt_id: int,
) -> None:
    """Copy what came before the checkpoint, and what followed it at its own step."""
    owner = {"trial_id": trial_id, "attempt_id": attempt_id, "experiment_id": experiment_id}
    cut = Cut.at_checkpoint(connection, source.uuid)
    after = _section_after(connection, source, attempt_id)
    _copy(connection, t.splits, [t.splits.c.trial_id == source.trial_id], **owner)
    for table in (t.reports, t.media):
        early, late = [], []
        for ids, past in rollback.rows_past(connection, table, source.trial_id, cut):
            early += ids[~past.after].tolist()
            late += ids[past.after & ~past.dropped].tolist()
        for some in batches(sorted(early)):
            _copy(connection, table, [table.c.id.in_(some)], **owner)
        for some in batches(sorted(late)):
            _copy(connection, table, [table.c.id.in_(some)], **owner, section=after)

    copies, c = {}, t.chunks.c
    curves = (t.series.c.trial_id == source.trial_id, t.series.c.group != SYSTEM)
    for series in connection.execute(t.series.select().where(*curves).order_by("id")).all():
        row = {"group": series.group, "name": series.name, "free_steps": series.free_steps}
        added = t.series.insert().values(**row, trial_id=trial_id).returning(t.series.c.id)
        copies[series.id] = {"series_id": connection.scalar(added), "attempt_id": attempt_id}
    cut_short: defaultdict[int, dict[int, Any]] = defaultdict(dict)
    for chunks, past in rollback.points_past(connection, source.trial_id, cut):
        within = np.where(past.after, after, chunks.places.section)
        for chunk, span in chunks.spans():
            kept = ~past.dropped[span]
            rest = kept.any() and rollback.chunk_columns(
                chunks.points[span][kept], within[span][kept]
            )
            cut_short[chunk.series_id][chunk.id] = rest
    for series_id, copy in copies.items():
        whole = [c.series_id == series_id, ~c.hidden, c.id.not_in(cut_short[series_id])]
        _copy(connection, t.chunks, whole, **copy)
        for rest in filter(None, cut_short[series_id].values()):
            connection.execute(t.chunks.insert(), {**rest, **copy, "hidden": False})
    has_points = sa.exists().where(c.series_id == t.series.c.id)
    connection.execute(t.series.delete().where(t.series.c.trial_id == trial_id, ~has_points))


def _section_after(connection: sa.Connection, source: CheckpointRow, attempt_id: int) -> int:
    """Have the copy of the checkpoint cover every section of the original. Return the next."""
    marks = sa.select(t.attempts.c.bookmark).filter_by(trial_id=source.trial_id)
    last = max(Bookmark.of(mark).section for mark in connection.scalars(marks))
    connection.execute(t.checkpoints.update().filter_by(attempt_id=attempt_id).values(section=last))
    bookmark = Bookmark(section=last + 1, is_partial=True)  # Its checkpoint has the counts.
    connection.execute(t.attempts.update().filter_by(id=attempt_id).values(bookmark=bookmark))
    return last + 1


def _copy(
    connection: sa.Connection, table: sa.Table, among: list[sa.ColumnElement[bool]], **changes: Any
) -> None:
    """In the order of their ids, with those of the changes that the table has a column for."""
    names = [column.name for column in table.c if column.name != "id"]
    values = [
        sa.literal(changes[n], table.c[n].type) if n in changes else table.c[n] for n in names
    ]
    rows = sa.select(*values).where(*among).order_by(*table.primary_key)
    connection.execute(table.insert().from_select(names, rows))


@contextlib.contextmanager
def _copied(home: Home, source: CheckpointRow, location: str) -> Iterator[dict[str, FileDigest]]:
    """The copy's files, which are removed if the block raises.

    No row names them until then, and the lock keeps `doctor` from taking them for an orphan.
    """
    target, staging = locations.backend(home, location), Path(f"{home.catalog}.forking")
    with writing_to(home.root), import_lock(home):
        shutil.rmtree(staging, ignore_errors=True)  # A fork that was killed left it.
        try:
            yield _copy_files(locations.backend(home, source.location), source, target, staging)
        except Exception:  # An interrupt may come after the commit.
            with contextlib.suppress(StorageError):
                target.remove()
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _copy_files(
    backend: StorageBackend, source: CheckpointRow, target: StorageBackend, staging: Path
) -> dict[str, FileDigest]:
    if source.state is not CheckpointState.COMPLETED:
        raise CheckpointNotFound(f"Some of the files of checkpoint {source.uuid} were deleted.")
    try:
        stored = backend.files({n: file for n, file in source.files.items() if not n.endswith("/")})
    except Lost as lost:
        raise CheckpointNotFound(f"Checkpoint {source.uuid} has lost {lost}.") from None
    folder = target.begin(staging)
    with writing_to(folder):
        for name, digest in source.files.items():
            (folder / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
            is_changed = name in stored and _copy_file(stored[name], folder / name) != digest
            if is_changed and name != files.METADATA_FILE:  # Users may edit that one.
                raise StorageError(f"{backend.shown()}/{name} has changed since it was stored.")
    return target.finish(folder, {})


def _copy_file(file: StoredFile, path: Path) -> FileDigest:
    with file.opened() as content:
        path.touch(content.facts.mode | 0o600)
        digest = files.write(path, content.blocks)
    os.utime(path, ns=(content.facts.modified,) * 2)
    return digest
