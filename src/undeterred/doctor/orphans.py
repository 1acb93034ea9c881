"""Find folders that no row names.

Only the store's own folder is searched: what lies in a shared folder or a bucket may be another
store's. Candidates are listed before the catalog is read, so none is newer than its rows.
"""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import sqlalchemy as sa

from undeterred.catalog import checks
from undeterred.catalog.store import Store
from undeterred.doctor import catalog
from undeterred.doctor.findings import Finding, set_aside
from undeterred.journal.files import JournalFile
from undeterred.storage import files, locations, snapshot
from undeterred.system import secrets
from undeterred.system.home import Home
from undeterred.system.permissions import import_lock

_PATTERNS = (
    *("checkpoints/*", "snapshots/*", "experiments/[0-9]*", "trials/[0-9]*"),
    *("secrets/*", "trials/*/artifacts/*", "trials/*/incoming/.incoming-*"),
    f"trials/*/attempts/*{files.DISPLACED_MARK}*",
)
# Where no record comes before a folder, or one may be slow to cross a shared disk.
_SETTLING_SECONDS = 3600


@contextlib.contextmanager
def found(store: Store) -> Iterator[list[Finding]]:
    """Yield the orphans. They may be moved inside the block, where no import or fork can begin."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(import_lock(store.home).acquire(blocking=False))
        except filelock.Timeout:
            yield [Finding("orphan", "Orphans were not looked for during an import or a fork.")]
            return
        candidates = _candidates(store.home)
        store.ingester.ingest()
        # A server puts a folder in place inside the transaction that names it.
        with store.database.writing() as connection:
            claims = _Claims(store.home, connection)
        yield [
            Finding("orphan", _describe(path), functools.partial(_move, store, path))
            for path in candidates
            if claims.is_orphan(path)
        ]


def _candidates(home: Home) -> list[Path]:
    """A link may lead to a shared folder, so nothing at or beyond one counts."""
    root = home.root.resolve()
    paths = (path for pattern in _PATTERNS for path in sorted(home.root.glob(pattern)))
    return [p for p in paths if Path(os.path.realpath(p)) == root / p.relative_to(home.root)]


def _describe(path: Path) -> str:
    if files.DISPLACED_MARK not in path.name:
        return f"Nothing refers to {path}."
    return (
        f"Nothing refers to {path}. It holds the files of an earlier run with this number, which "
        "the catalog lost when it was restored or replaced."
    )


def _move(store: Store, path: Path) -> str:
    return f"Moved to {set_aside(store.home, path)}."


class _Claims:
    def __init__(self, home: Home, connection: sa.Connection) -> None:
        self._home = home
        self._trials = {str(i) for i in checks.trial_ids(connection)}
        named = [Path(os.path.realpath(path)) for path in _named_paths(home, connection)]
        self._named = {*named, *(parent for path in named for parent in path.parents)}

        writing = {file.attempt for file in JournalFile.all_in(home.journals)}
        unsettled = checks.trials_that_may_deliver(connection, writing)
        self._in_use = {str(i) for i in (*catalog.live_trials(connection), *unsettled)}

    def is_orphan(self, path: Path) -> bool:
        try:
            is_settled = time.time() - path.stat().st_mtime > _SETTLING_SECONDS
        except FileNotFoundError:
            return False
        if path.resolve() in self._named:
            return False
        match path.relative_to(self._home.root).parts:
            case ["snapshots" | "secrets", _]:
                return is_settled
            case ["checkpoints", _]:
                return is_settled or not self._in_use
            case ["trials", trial, "attempts", _]:
                return trial in self._trials
            case ["trials", trial, _, _]:  # A trial that is itself an orphan goes whole.
                return trial in self._trials and trial not in self._in_use
            case _:
                return True


def _named_paths(home: Home, connection: sa.Connection) -> Iterator[Path]:
    yield from map(home.trial, checks.trial_ids(connection))
    for row in checks.experiments(connection):
        yield secrets.path(home, row.uuid)
        yield home.experiment(row.id)
        if row.snapshot:
            yield from (snapshot.archive(home, row.snapshot), snapshot.copies(home, row.snapshot))
    for location in checks.locations_in_use(connection):
        if not locations.is_url(location) and "\0" not in location:
            yield home.locate(location)
