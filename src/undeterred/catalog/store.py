"""A store: one folder that holds a catalog, journals and files."""

import contextlib
import copy
import functools
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from undeterred.catalog.attempts.attempts import Attempts
from undeterred.catalog.database import outages
from undeterred.catalog.database.base import Database, refuse_catalog_on_a_node
from undeterred.catalog.database.read_only import ReadOnlyDatabase, is_read_only
from undeterred.catalog.database.sqlite import SqliteDatabase
from undeterred.catalog.entities.checkpoints import Checkpoints
from undeterred.catalog.entities.deletion import Deletion
from undeterred.catalog.entities.experiments import Catalog
from undeterred.catalog.entities.registry import Registry
from undeterred.catalog.entities.retention import Retention
from undeterred.catalog.entities.users import Users
from undeterred.catalog.entities.workspaces import Workspaces, add_defaults
from undeterred.catalog.ingestion.ingester import Ingester
from undeterred.catalog.queries.finding import Finder
from undeterred.catalog.removals import Removals
from undeterred.catalog.results.attachments import Artifacts, Media
from undeterred.catalog.results.folders import Files
from undeterred.catalog.results.results import Results
from undeterred.errors import CatalogUnreachable, StorageError, UndeterredError
from undeterred.system import permissions
from undeterred.system.extras import require
from undeterred.system.home import Home

if TYPE_CHECKING:
    from undeterred.catalog.results.masks import Masks

logger = logging.getLogger(__name__)

_known: dict[Home, "Store"] = {}


class Store:
    """A store's catalog and files. Any number of processes on one host may open the same one."""

    def __init__(self, home: Home | None = None, *, is_scratch: bool = False) -> None:
        """A scratch store has its catalog in SQLite, whatever UNDETERRED_DATABASE says."""
        self.home = home or Home.from_environment()
        if self.home.url:
            raise UndeterredError(
                "This works only on a local store. Unset UNDETERRED_URL, or do it on the server."
            )
        permissions.create(self.home)
        self.database = SqliteDatabase(self.home) if is_scratch else _database_of(self.home)
        self.ingester = Ingester(self.home, self.database)
        self._add_readers()
        self.users = Users(self.database)
        self.workspaces = Workspaces(self.database)
        self.registry = Registry(self.home, self.database)
        self._removals = Removals(self.home, self.database)
        self.delete = Deletion(self.home, self._removals)
        self.retention = Retention(self.database, self.delete)

    def _add_readers(self) -> None:
        self.catalog = Catalog(self.database)
        self.attempts = Attempts(self.home, self.database, self.ingester)
        self.checkpoints = Checkpoints(self.database)
        self.results = Results(self.database)
        self.media = Media(self.database)
        self.artifacts = Artifacts(self.database)
        self.files = Files(self.home, self.catalog, self.checkpoints, self.artifacts)
        self.finder = Finder(self.database)

    @functools.cached_property
    def masks(self) -> "Masks":
        from undeterred.catalog.results.masks import Masks  # A running trial needs none of this.

        return Masks(self.home, self.database)

    @functools.cached_property
    def masked(self) -> "Store":
        """The store as users read it, without secrets. Refresh it through the true one."""
        from undeterred.catalog.results.masked_folders import MaskedFiles
        from undeterred.catalog.results.masks import MaskedDatabase

        database, view = MaskedDatabase(self.database, self.masks), copy.copy(self)
        view.database, view.masked = database, view
        Store._add_readers(view)
        view.files = MaskedFiles(
            self.home, self.catalog, self.checkpoints, self.artifacts, self.masks
        )
        view.retention = Retention(database, self.delete)
        return view

    @staticmethod
    @contextlib.contextmanager
    def for_one_call(home: Home, *, retries_outages: bool = False) -> Iterator["Store"]:
        """Open a store and disconnect afterwards, as SQLite's connections must not cross a fork."""
        with outages.retrying() if retries_outages else contextlib.nullcontext():
            if home not in _known or not home.catalog.exists():
                _known[home] = Store(home)
            try:
                yield _known[home]
            finally:
                _known[home].database.disconnect()

    def refresh(self) -> None:
        """Catch up before reading. A store that cannot be written to can still be read."""
        steps = [self.ingester.ingest, self.attempts.release_abandoned, self._removals.carry_out]
        if isinstance(self.database, ReadOnlyDatabase):
            steps = [self.database.catch_up, *steps[:-1]]
        try:
            with self.database.housekeeping():
                for step in steps:
                    self.database.with_retries(step)
        except CatalogUnreachable:
            raise  # Nor can it be read, and a run that went on from here would hide what it missed.
        except StorageError as error:
            logger.warning("The newest results may be missing. %s", error)


def _database_of(home: Home) -> Database:
    if not (url := os.environ.get("UNDETERRED_DATABASE", "").strip()):
        refuse_catalog_on_a_node(home)
        return ReadOnlyDatabase(home) if is_read_only(home) else SqliteDatabase(home)
    require("psycopg", "A catalog in UNDETERRED_DATABASE", "postgres")
    from undeterred.catalog.database.postgres.database import PostgresDatabase

    return PostgresDatabase(home, url, add_defaults)
