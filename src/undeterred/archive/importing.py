"""Add an archive's experiments to a store: all that are new to it, or none."""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from undeterred.archive import container, exporting, unpacking
from undeterred.archive.container import BadArchive, Reader
from undeterred.catalog import schema as t
from undeterred.catalog.store import Store
from undeterred.catalog.transfer import merging
from undeterred.catalog.transfer.layout import Layout, Sealed
from undeterred.errors import UndeterredError
from undeterred.storage import files
from undeterred.system import permissions, secrets
from undeterred.system.disk import sync_path, writing_to
from undeterred.system.home import Home
from undeterred.system.secrets import Secrets


@dataclasses.dataclass(frozen=True)
class ImportedExperiment:
    """An archive's experiment. `source_id` is its old id, and `trial_ids` maps old to new."""

    id: int
    source_id: int
    name: str
    trial_ids: dict[int, int]
    is_new: bool


def import_archive(store: Store, path: Path, name: str = "") -> list[ImportedExperiment]:
    """Add an archive's new experiments to a store. Messages call the file `name`, if given."""
    try:
        with _staging(store.home) as folder, contextlib.ExitStack() as stack:
            archive, staged = stack.enter_context(_opened(path, folder / "given"))
            counterparts = functools.partial(merging.counterparts, staged.database, store.database)
            present = counterparts(t.experiments)
            held = staged.catalog.experiments()
            if new := [one.id for one in held if one.id not in present]:
                source, withheld = staged, {}
                if not all(one.masked for one in held):
                    withheld = _mask(archive, staged, new, folder / "archive")
                    archive, source = stack.enter_context(
                        _opened(folder / "archive", folder / "masked")
                    )
                _add(archive, source, store, new, withheld)
            ids, trial_ids = counterparts(t.experiments), counterparts(t.trials)
            imported = []
            for one in held:
                own = [trial.id for trial in staged.catalog.trials(one.id)]
                trials = {old: trial_ids[old] for old in own if old in trial_ids}
                is_new = one.id not in present
                imported.append(ImportedExperiment(ids[one.id], one.id, one.name, trials, is_new))
            return imported
    except BadArchive as error:
        reason = " ".join(str(error).splitlines())  # It may quote the archive.
        raise UndeterredError(f"Cannot import {name or path}: {reason}.") from None


@contextlib.contextmanager
def _staging(home: Home) -> Iterator[Path]:
    folder = Path(f"{home.catalog}.importing").resolve()
    with writing_to(home.root), permissions.import_lock(home), contextlib.ExitStack() as stack:
        shutil.rmtree(folder, ignore_errors=True)  # An import that was killed left it.
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        permissions.make_folder(folder)
        yield folder


@contextlib.contextmanager
def _opened(path: Path, folder: Path) -> Iterator[tuple[Reader, Store]]:
    """An archive that has been read as far as its files, and a store with its rows."""
    with container.opening(path) as archive:
        permissions.make_folder(folder)
        staged = Store(Home(folder), is_scratch=True)
        try:
            unpacking.unpack_rows(archive, staged)
            yield archive, staged
        finally:
            staged.database.disconnect()


def _mask(archive: Reader, staged: Store, ids: list[int], path: Path) -> dict[str, Secrets]:
    """Write an older archive again without its secrets, and return those by experiment's UUID."""
    with staged.database.reading() as connection:
        layout = Layout.of(connection, ids)
    unpacking.unpack_files(archive, staged.home.root, layout)
    exporting.export(staged, ids, path)
    managed = (one for one in staged.catalog.experiments() if one.managed and one.id in ids)
    withheld = {one.uuid: staged.masks.secrets(one.id) for one in managed}
    for name in (*layout.trials.values(), *(sealed.name for sealed in layout.checkpoints)):
        shutil.rmtree(staged.home.locate(name), ignore_errors=True)  # The disk may be tight.
    return withheld


def _add(
    archive: Reader, staged: Store, store: Store, ids: list[int], withheld: dict[str, Secrets]
) -> None:
    home, root = store.home, staged.home.root
    with staged.database.reading() as source, contextlib.ExitStack() as undo:
        with store.database.reading() as target:
            merging.require_no_clash(source, target, ids)
        layout = Layout.of(source, ids)
        unpacking.unpack_files(archive, root, layout)
        moves = {s.name: home.locate(s.name) for s in layout.checkpoints if not _is_there(home, s)}
        with store.database.writing() as target:
            new = merging.reserve_ids(target, ids, layout.trials)
        moves |= {name: home.trial(new.trials[old]) for old, name in layout.trials.items()}
        moves |= {n: home.experiment(new.experiments[old]) for old, n in layout.experiments.items()}
        for name, target_path in moves.items():
            if (root / name).is_dir():
                _require_free(target_path)
                undo.callback(shutil.rmtree, target_path, ignore_errors=True)
                _move(root / name, target_path)
        for uuid, found in withheld.items():
            undo.callback(secrets.path(home, uuid).unlink, missing_ok=True)
            secrets.save(home, uuid, found)
        with store.database.writing() as target:
            merging.merge(source, target, new)
            # Under the lock, as deleting an experiment drops a snapshot that no row refers to.
            for name in layout.snapshots.values():
                if not home.locate(name).exists():
                    _move(root / name, home.locate(name))
            # From here an interrupt must not take the files from rows that may be committed.
            undo.pop_all()


def _is_there(home: Home, checkpoint: Sealed) -> bool:
    """An import that was killed may have put it in place already."""
    folder = home.locate(checkpoint.name)
    is_same = folder.is_dir() and files.listing(folder) == sorted(checkpoint.files)
    if is_same and files.seal(folder) == checkpoint.files:
        return True
    _require_free(folder)
    return False


def _require_free(target_path: Path) -> None:
    if os.path.lexists(target_path):
        raise UndeterredError(
            f"Cannot import: {target_path} is in the way, so move it out of the store."
        )


def _move(source: Path, target_path: Path) -> None:
    target_path.parent.mkdir(exist_ok=True)
    shutil.move(source, target_path)
    sync_path(target_path.parent)
