"""Turn an archive into a store of its own, believing nothing that it says.

The real store is touched only once this one has proved sound, and is filled from it.
"""

import gzip
import hashlib
import os
import posixpath
import re
import shutil
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import get_type_hints

import msgspec
import sqlalchemy as sa
import zstandard

from undeterred.archive import encoding
from undeterred.archive.container import (
    SHARED,
    BadArchive,
    Copy,
    End,
    File,
    Folder,
    Header,
    Reader,
    Rows,
    Symlink,
)
from undeterred.catalog import schema as t
from undeterred.catalog.rows import ProjectRow, State
from undeterred.catalog.series import CHUNK_POINTS, decode_chunk, points_in
from undeterred.catalog.store import Store
from undeterred.catalog.transfer import tables
from undeterred.catalog.transfer.layout import Layout, moved_inside
from undeterred.catalog.transfer.tables import Row
from undeterred.errors import NotFoundException
from undeterred.journal.records import FileDigest
from undeterred.storage import snapshot
from undeterred.system.disk import sync_path

_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_BAD_VALUE = (
    *(msgspec.MsgspecError, zstandard.ZstdError, sa.exc.StatementError, NotFoundException),
    *(ValueError, TypeError, LookupError, OverflowError, RecursionError, MemoryError),
)
_BAD_NAME = (FileExistsError, NotADirectoryError, IsADirectoryError)


def unpack_rows(archive: Reader, staged: Store) -> None:
    """Insert an archive's rows into a scratch store, and validate them.

    A column that an older archive lacks gets its default. A migration that does more than add such
    columns and tables must be repeated here, for archives from before it.
    """
    if not isinstance(archive.entry, Header):
        raise BadArchive("it has no header")
    if archive.entry.catalog > t.REVISION:
        raise BadArchive("a newer Undeterred wrote it, so upgrade to read it")
    archive.advance()
    try:
        with staged.database.writing() as connection:
            _insert(archive, connection)
        _read_back(staged)
    except _BAD_VALUE as error:
        reason = getattr(error, "orig", error)
        raise BadArchive(f"it holds a malformed row ({reason})") from None


def _insert(archive: Reader, connection: sa.Connection) -> None:
    while isinstance(archive.entry, Rows):
        table, rows = encoding.decode(archive.entry, connection.dialect)
        for row in rows:
            _check(table, row)
        tables.insert(connection, table, rows)
        archive.advance()


def _check(table: sa.Table, row: Row) -> None:
    if moved_inside(table, row) != row:
        raise BadArchive(f"one of its {table.name} has a location outside the store")
    for name in (row.get("uuid"), row.get("snapshot")):
        if name is not None and not _PLAIN_NAME.fullmatch(name):
            raise BadArchive(f"one of its {table.name} has the invalid name {name!r}")
    if table is t.experiments and (row["supervisor"] or row["state"] == State.RUNNING):
        raise BadArchive("it holds a running experiment")
    if table is t.trials:
        State(row["state"])  # Reading back would pass over a trial of an unknown state.
    if table is t.chunks and not _is_whole(row["data"], row["points"]):
        raise BadArchive("it holds a malformed series")


def _is_whole(chunk: bytes, points: int) -> bool:
    """What it claims is checked before any memory is given to it."""
    return 0 < points_in(chunk) <= CHUNK_POINTS and len(decode_chunk(chunk)) == points


def _read_back(staged: Store) -> None:
    """One row of the wrong shape would break every listing in the store that took it."""
    experiments = staged.catalog.experiments()
    if not experiments:
        raise BadArchive("it holds no experiment")
    for experiment in experiments:
        staged.checkpoints.of_experiment(experiment.id)
        for trial in staged.catalog.trials(experiment.id):
            staged.attempts.of_trial(trial.id)
            staged.artifacts.of_trial(trial.id)
            staged.media.of_trial(trial.id)
            staged.results.splits(trial.id)
            for group in staged.results.report_groups(trial.id):
                staged.results.reports_with_batches(trial.id, group)
    for model in staged.registry.all():
        staged.registry.versions(model.id)
    with staged.database.reading() as connection:
        # Listing projects would add the default one, whose id or name the archive may have taken.
        for notes in tables.project_notes(connection):
            msgspec.convert(notes, get_type_hints(ProjectRow)["notes"])
        for sealed in Layout.of(connection, [one.id for one in experiments]).sealed:
            for name in ("", *sealed.files):
                _parts(f"{sealed.name}/{name}".removesuffix("/"))


def unpack_files(archive: Reader, root: Path, layout: Layout) -> None:
    """Unpack what lies in `layout`, and pass over the files of other experiments."""
    tops = {*layout.experiments.values(), *layout.trials.values(), *layout.snapshots.values()}
    tops |= {sealed.name for sealed in layout.checkpoints}
    awaited = {
        f"{sealed.name}/{name}": digest
        for sealed in layout.sealed
        for name, digest in sealed.files.items()
        if not name.endswith("/")
    }
    links: dict[str, str] = {}
    shared: dict[bytes, FileDigest] = {}
    while not isinstance(entry := archive.entry, End):
        if not isinstance(entry, File | Copy | Folder | Symlink):
            raise BadArchive("its entries are out of order")
        name = os.fsdecode(entry.path)
        try:
            if isinstance(entry, File) and _parts(name)[:-1] == [SHARED]:
                shared[entry.path] = _write(archive, entry, root, name)
            elif "/".join(_parts(name)[:2]) not in tops:
                for _ in archive.content(entry.size if isinstance(entry, File) else 0):
                    pass
            elif isinstance(entry, Symlink):
                links[name] = os.fsdecode(entry.target)
            elif isinstance(entry, Folder):
                (root / name).mkdir(parents=True, exist_ok=True)
            else:
                if isinstance(entry, Copy):
                    digest = _link(entry, shared, root)
                else:
                    digest = _write(archive, entry, root, name)
                if awaited.pop(name, digest) != digest:
                    raise BadArchive(f"its {name} does not match its hash")
        except _BAD_NAME:
            raise BadArchive(f"its {name} clashes with another of its files") from None
        archive.advance()
    if awaited:
        raise BadArchive(f"it lacks {next(iter(awaited))}")
    for content_hash, name in layout.snapshots.items():
        _check_snapshot(root / name, content_hash)
    _finish(root, tops, links)


def _parts(name: str) -> list[str]:
    parts = name.split("/")
    if "\0" in name or {"", ".", ".."} & set(parts):
        raise BadArchive(f"the name {name!r} leads outside the store")
    return parts


def _write(archive: Reader, entry: File, root: Path, name: str) -> FileDigest:
    if entry.size > shutil.disk_usage(root).free:
        raise BadArchive(f"its {name} has {entry.size:,} bytes, more than the store has room for")
    path, sha256 = root / name, hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o777 if entry.executable else 0o666, exist_ok=False)
    with path.open("wb") as file:
        for block in archive.content(entry.size):
            sha256.update(block)
            file.write(block)
    os.utime(path, ns=(entry.modified, entry.modified))
    sync_path(path)
    return FileDigest(entry.size, sha256.hexdigest())


def _link(entry: Copy, shared: dict[bytes, FileDigest], root: Path) -> FileDigest:
    path, source = root / os.fsdecode(entry.path), root / os.fsdecode(entry.source)
    if entry.source not in shared:
        raise BadArchive(f"its {os.fsdecode(entry.path)} is a copy of a file that it lacks")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.hardlink_to(source)
    except OSError:  # The disk has no hard links, or no more for this file.
        path.touch(exist_ok=False)
        shutil.copy2(source, path)
        sync_path(path)
    return shared[entry.source]


def _check_snapshot(path: Path, content_hash: str) -> None:
    """Later experiments with the same code would run whatever is stored under its name."""
    sha256 = hashlib.sha256()
    try:
        with gzip.open(path) as tar:
            while tar.tell() <= snapshot.MAX_TAR_BYTES and (block := tar.read(2**20)):
                sha256.update(block)
    except (OSError, EOFError, zlib.error):
        raise BadArchive(f"its code snapshot {content_hash} is missing or malformed") from None
    if sha256.hexdigest() != content_hash:
        raise BadArchive(f"its code snapshot {content_hash} does not match its hash")


def _finish(root: Path, tops: Collection[str], links: dict[str, str]) -> None:
    """Links come last, so that nothing is ever written through one."""
    for name, target in links.items():
        link, depth = root / name, len(_parts(name)) - 3
        # It climbs only at its start and only through real folders, so no chain of links escapes.
        if (
            "\0" in target
            or posixpath.isabs(target)
            or posixpath.normpath(target) != target
            or target.split("/").count("..") > depth
            or Path(os.path.realpath(link.parent)) != link.parent
        ):
            raise BadArchive(f"its link {name} leads out of its folder")
        try:
            link.symlink_to(target)
        except (*_BAD_NAME, FileNotFoundError):
            raise BadArchive(f"its link {name} clashes with another of its files") from None
    for top in tops:
        for folder, _, _ in os.walk(root / top):
            sync_path(Path(folder))
