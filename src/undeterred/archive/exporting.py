"""Write experiments to an archive."""

import functools
import hashlib
import logging
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from pathlib import Path

import sqlalchemy as sa

from undeterred.archive import container, encoding
from undeterred.archive.container import File, Folder, Header, Symlink, Writer
from undeterred.catalog import schema as t
from undeterred.catalog.store import Store
from undeterred.catalog.transfer import tables
from undeterred.catalog.transfer.layout import Layout, Sealed, moved_inside
from undeterred.catalog.transfer.tables import Row
from undeterred.errors import StorageError, UndeterredError
from undeterred.journal.records import FileDigest
from undeterred.storage import code_copies, locations, private_files, snapshot
from undeterred.storage.backend import Lost, StoredFile
from undeterred.storage.local import LocalFile
from undeterred.storage.masked_files import FileMask
from undeterred.storage.private_files import MANIFEST
from undeterred.system.home import Home

logger = logging.getLogger(__name__)


# The folders that began as a copy of the code.
_COPY_OF_CODE = re.compile(r"trials/\d+(/attempts/\d+)?/work(-\d+)?|experiments/\d+/code")


def export(store: Store, experiment_ids: Collection[int], path: Path) -> None:
    """Write experiments to a new file, as users are shown them: without secrets."""
    with container.creating(path) as archive:
        archive.add(Header(t.REVISION))
        with store.database.reading() as connection:
            attempts = tables.require_idle(connection, experiment_ids)
            exporter = _Exporter(archive, store, connection, experiment_ids)
            for table in tables.CARRIED:
                rows = exporter.rows(connection, table)
                for entry in encoding.encode(table, rows, connection.dialect):
                    archive.add(entry)
        exporter.add_files()
        with store.database.reading() as connection:
            if tables.require_idle(connection, experiment_ids) != attempts:
                raise UndeterredError("An experiment ran while it was being exported. Try again.")


class _Exporter:
    """Rows name snapshots and list hashes, so files are masked before any row is written."""

    def __init__(
        self, archive: Writer, store: Store, connection: sa.Connection, ids: Collection[int]
    ) -> None:
        self._archive, self._home, self._masks, self._ids = archive, store.home, store.masks, ids
        self._layout = Layout.of(connection, ids)
        self._owners = tables.experiments_by_trial(connection, ids)
        self._code = {
            own: store.masked.files.code(own) for own in tables.with_code(connection, ids)
        }
        self._mask_of = functools.cache(store.masks.files)
        self._digests = {
            sealed.name: self._mask(sealed).digests(self._stored(sealed), sealed.files)
            for sealed in self._layout.sealed
        }
        self._shared: dict[Hashable, tuple[str, FileDigest]] = {}
        self._left_out: list[Path] = []

    def rows(self, connection: sa.Connection, table: sa.Table) -> Iterator[Row]:
        for batch in tables.in_batches(tables.rows_of(connection, table, self._ids)):
            self._masks.mask_rows(connection, batch, with_code=True)
            for row in (moved_inside(table, row) for row in batch):
                if table is t.experiments:
                    _, code = self._code.get(row["id"], (None, None))
                    row |= {"snapshot": code, "masked": True}
                elif "files" in row:
                    row["files"] = self._digests.get(row["location"], row["files"])
                yield row

    def add_files(self) -> None:
        for code, home in {code: home for home, code in self._code.values()}.items():
            self._archive.add_file(
                str(snapshot.archive(Home(Path()), code)), snapshot.archive(home, code)
            )
        for sealed in self._layout.sealed:
            self._add_sealed(sealed)
        trials = ((self._owners[own], name) for own, name in self._layout.trials.items())
        for experiment_id, name in (*self._layout.experiments.items(), *trials):
            if (folder := self._home.locate(name).resolve()).is_dir():
                self._add_folder(experiment_id, name, folder, folder, lambda _: False)
        if self._left_out:
            logger.warning(
                "Left out %d special files or links that lead out of their trial's folder, "
                "such as %s.",
                len(self._left_out),
                self._left_out[0],
            )

    def _mask(self, sealed: Sealed) -> FileMask:
        return self._mask_of(self._owners[sealed.trial_id])

    def _stored(self, sealed: Sealed) -> dict[str, StoredFile]:
        try:
            return locations.backend(self._home, sealed.location).files(sealed.files)
        except Lost as lost:
            raise StorageError(f"Cannot read {lost}: No such file or directory.") from None

    def _add_sealed(self, sealed: Sealed) -> None:
        self._archive.add(Folder(os.fsencode(sealed.name)))
        stored = self._stored(sealed)
        for name, digest in self._digests[sealed.name].items():
            if name.endswith("/"):
                self._archive.add(Folder(os.fsencode(f"{sealed.name}/{name[:-1]}")))
                continue
            is_masked = digest != sealed.files[name]
            file = self._mask(sealed).shown(name, stored[name]) if is_masked else stored[name]
            key = (name, digest.sha256) if code_copies.is_code(name) else None
            if not file or self._add_once(f"{sealed.name}/{name}", file, key) != digest:
                shown = locations.backend(self._home, sealed.location).shown()
                raise StorageError(f"{shown}/{name} has changed since it was stored.")

    def _add_once(self, name: str, file: StoredFile, key: Hashable | None) -> FileDigest:
        """Files with one key are stored once, and linked on import."""
        if key is None:
            return self._add_stored(name, file)
        if key not in self._shared:
            source = f"{container.SHARED}/{len(self._shared)}"
            self._shared[key] = source, self._add_stored(source, file)
        source, digest = self._shared[key]
        self._archive.add(container.Copy(os.fsencode(name), os.fsencode(source)))
        return digest

    def _add_stored(self, name: str, file: StoredFile) -> FileDigest:
        sha256 = hashlib.sha256()
        with file.opened() as (size, facts, blocks):
            self._archive.add(
                File(os.fsencode(name), size, bool(facts.mode & 0o100), facts.modified)
            )
            for block in blocks:
                sha256.update(block)
                self._archive.write(block)
        return FileDigest(size, sha256.hexdigest())

    def _add_folder(
        self, owner: int, name: str, folder: Path, top: Path, is_private: Callable[[Path], bool]
    ) -> None:
        self._archive.add(Folder(os.fsencode(name)))
        try:
            children = sorted(folder.iterdir())
        except OSError as error:
            raise StorageError(f"Cannot read {folder}: {error.strerror}.") from None
        if _COPY_OF_CODE.fullmatch(name):
            is_private = self._begin_copy_of_code(owner, name, folder)
        for path in children:
            inner = f"{name}/{path.name}"
            if inner in self._digests:
                continue
            if path.is_symlink():
                if (target := Path(os.path.realpath(path))).is_relative_to(top):
                    relative = os.path.relpath(target, folder)
                    self._archive.add(Symlink(os.fsencode(inner), os.fsencode(relative)))
                else:
                    self._left_out.append(path)
            elif path.is_dir():
                self._add_folder(owner, inner, path, top, is_private)
            elif not path.is_file():
                self._left_out.append(path)
            elif not is_private(path):
                self._add_loose(owner, inner, path)

    def _add_loose(self, owner: int, name: str, path: Path) -> None:
        if file := self._mask_of(owner).shown(name, stored := LocalFile(path)):
            status = path.stat()
            is_idle_code = file is stored and status.st_nlink > 1 and status.st_mtime == 0
            self._add_once(name, file, (status.st_dev, status.st_ino) if is_idle_code else None)

    def _begin_copy_of_code(self, owner: int, name: str, folder: Path) -> Callable[[Path], bool]:
        """Return which of its files stay behind, for a resume to put the true ones back.

        An older one is given the list of those, which is how a resume knows of them.
        """
        is_listed, code = private_files.is_private_in(folder), self._masks.code(owner)
        withheld = code.withheld.files if code else {}
        if code and withheld and not (folder / MANIFEST).exists():
            for _, manifest in snapshot.read(code.home, code.snapshot, MANIFEST.__eq__):
                self._archive.add(File(os.fsencode(f"{name}/{MANIFEST}"), len(manifest), False, 0))
                self._archive.write(manifest)
        return lambda path: (own := str(path.relative_to(folder))) in withheld or is_listed(own)
