"""Write experiments to an archive."""

import hashlib
import logging
import os
from collections.abc import Collection
from pathlib import Path

import sqlalchemy as sa

from undeterred.errors import StorageError, UndeterredError
from undeterred.store import schema as t
from undeterred.store.archive import container, tables
from undeterred.store.archive.container import File, Folder, Header, Symlink, Writer
from undeterred.store.archive.layout import Layout, Sealed, moved_inside
from undeterred.store.home import Home
from undeterred.store.intake.records import FileDigest
from undeterred.store.managing import catalog
from undeterred.store.places import locations
from undeterred.store.places.place import Lost, StoredFile
from undeterred.store.rows import State
from undeterred.store.store import Store

logger = logging.getLogger(__name__)


def export(store: Store, experiment_ids: Collection[int], path: Path) -> None:
    with container.creating(path) as archive:
        archive.add(Header(t.REVISION))
        with store.database.reading() as connection:
            attempts = _require_idle(connection, experiment_ids)
            layout = Layout.of(connection, experiment_ids)
            for table in tables.CARRIED:
                rows = tables.rows_of(connection, table, experiment_ids)
                inside = (moved_inside(table, row) for row in rows)
                for entry in tables.encode(table, inside, connection.dialect):
                    archive.add(entry)
        _add_files(archive, store.home, layout)
        with store.database.reading() as connection:
            if _require_idle(connection, experiment_ids) != attempts:
                raise UndeterredError("An experiment ran while it was being exported. Try again.")


def _require_idle(connection: sa.Connection, experiment_ids: Collection[int]) -> int:
    """A running trial's files have no consistent state. Return how many attempts there are."""
    for experiment_id in experiment_ids:
        experiment = catalog.stored_experiment(connection, experiment_id)
        if experiment.state in (State.QUEUED, State.RUNNING):
            remedy = "Pause it, or let it end," if experiment.managed else "Let its script end"
            raise UndeterredError(f"Experiment {experiment_id} is running. {remedy} to export it.")
    count = sa.select(sa.func.count()).where(tables.belongs(t.attempts, experiment_ids))
    return connection.execute(count).scalar_one()


def _add_files(archive: Writer, home: Home, layout: Layout) -> None:
    for name in layout.snapshots.values():
        archive.add_file(name, home.locate(name))
    for sealed in layout.sealed:
        _add_sealed(archive, home, sealed)
    added = {sealed.name for sealed in layout.sealed}
    left_out = []
    for name in (*layout.experiments.values(), *layout.trials.values()):
        if (folder := home.locate(name).resolve()).is_dir():
            left_out += _add_folder(archive, name, folder, folder, added)
    if left_out:
        logger.warning(
            "Left out %d special files or links that lead out of their trial's folder, such as %s.",
            len(left_out),
            left_out[0],
        )


def _add_sealed(archive: Writer, home: Home, sealed: Sealed) -> None:
    archive.add(Folder(os.fsencode(sealed.name)))
    place = locations.place(home, sealed.location)
    try:
        stored = place.files({n: file for n, file in sealed.files.items() if not n.endswith("/")})
    except Lost as lost:
        raise StorageError(f"Cannot read {lost}: No such file or directory.") from None
    for name, digest in sealed.files.items():
        if name.endswith("/"):
            archive.add(Folder(os.fsencode(f"{sealed.name}/{name[:-1]}")))
        elif _add_stored(archive, f"{sealed.name}/{name}", stored[name]) != digest:
            raise StorageError(f"{place.shown()}/{name} has changed since it was stored.")


def _add_stored(archive: Writer, name: str, file: StoredFile) -> FileDigest:
    sha256 = hashlib.sha256()
    with file.opened() as (size, facts, blocks):
        archive.add(File(os.fsencode(name), size, bool(facts.mode & 0o100), facts.modified))
        for block in blocks:
            sha256.update(block)
            archive.write(block)
    return FileDigest(size, sha256.hexdigest())


def _add_folder(
    archive: Writer, name: str, folder: Path, top: Path, added: Collection[str]
) -> list[Path]:
    """Return what had to be left out."""
    archive.add(Folder(os.fsencode(name)))
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise StorageError(f"Cannot read {folder}: {error.strerror}.") from None
    left_out = []
    for path in children:
        inner = f"{name}/{path.name}"
        if inner in added:
            continue
        if path.is_symlink():
            if (target := Path(os.path.realpath(path))).is_relative_to(top):
                relative = os.path.relpath(target, folder)
                archive.add(Symlink(os.fsencode(inner), os.fsencode(relative)))
            else:
                left_out.append(path)
        elif path.is_dir():
            left_out += _add_folder(archive, inner, path, top, added)
        elif path.is_file():
            archive.add_file(inner, path)
        else:
            left_out.append(path)
    return left_out
