"""Run the checks, in an order in which each may trust those before it."""

from collections.abc import Iterator

from undeterred.catalog import checks
from undeterred.catalog.database.pairing import Pairing, WrongCatalog
from undeterred.catalog.database.sqlite import SqliteDatabase
from undeterred.catalog.store import Store
from undeterred.doctor import catalog, environment, journals, orphans, snapshots
from undeterred.doctor.findings import Finding, Progress
from undeterred.doctor.sealed import Inspection
from undeterred.errors import CatalogUnreachable, StorageError, UndeterredError
from undeterred.storage import locations
from undeterred.system import permissions
from undeterred.system.disk import DiskFull
from undeterred.system.home import Home


def examine(home: Home, progress: Progress, *, quick: bool = False) -> Iterator[Finding]:
    """Yield what is wrong with a store. Repair a finding, if at all, before taking the next."""
    if home.url:
        raise UndeterredError("Run doctor on the store's own machine, with UNDETERRED_URL unset.")
    permissions.refuse_if_closed(home.root)
    yield from environment.undelivered()
    if not home.catalog.exists() or not home.catalog.stat().st_size:
        # Opening it would make an empty catalog, and that would discard every journal.
        if any(home.root.glob("trials/*")) or any(home.journals.glob("*")):
            yield _unusable(home, f"The catalog {home.catalog} is missing or empty.")
        elif not Home.of_all_servers():
            raise UndeterredError(f"There is no store in {home.root}.")
        return
    try:
        store = Store(home)
        if complaint := checks.corruption(store.database, quick=quick):
            raise StorageError(f"The catalog {store.database.name} is corrupt: {complaint}.")
    except (CatalogUnreachable, WrongCatalog, DiskFull):
        raise
    except StorageError as error:
        yield _unusable(home, str(error))
        return
    try:
        yield from _examine_contents(store, progress, quick)
    finally:
        store.database.disconnect()


def _examine_contents(store: Store, progress: Progress, quick: bool) -> Iterator[Finding]:
    if isinstance(store.database, SqliteDatabase):
        yield from environment.networked_catalog(store.home)
    with store.database.reading() as connection:
        storages = dict.fromkeys(row.storage for row in checks.experiments(connection))
    folders = [store.home.locate(one) for one in storages if not locations.is_url(one)]
    yield from environment.full_disks([store.home.root, *folders])

    if gaps := catalog.broken_references(store.database):
        yield from gaps
    else:
        store.ingester.ingest()  # As any reader would.
        yield from catalog.abandoned(store)
    yield from journals.damaged(store)
    if not quick:
        yield from catalog.damaged_series(store.database, progress)
    inspection = Inspection(store, progress, quick=quick)
    yield from inspection.of_checkpoints()
    yield from inspection.of_artifacts()
    yield from snapshots.damaged(store, progress, quick=quick)
    if not gaps:  # A catalog that lacks rows would make orphans of results.
        with orphans.found(store) as findings:
            yield from findings


def _unusable(home: Home, reason: str) -> Finding:
    remedy = (
        "restore the database from a backup"
        if Pairing.of(home)
        else "restore catalog.db from a backup, or salvage it with the sqlite3 program's .recover"
    )
    return Finding(
        "catalog",
        f"{reason} Nothing else was checked or changed. If it is damaged, stop whatever uses the "
        f"store, copy {home.root}, and {remedy}. Checkpoints and artifacts are ordinary folders, "
        "which can be read without it. Runs since a backup are not listed again: their folders are "
        "kept, and doctor names them.",
    )
