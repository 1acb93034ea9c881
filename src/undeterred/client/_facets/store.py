"""A store as the client sees it."""

from typing import TYPE_CHECKING

from undeterred.client._facets.archives import Archives
from undeterred.client._facets.comparisons import Comparisons
from undeterred.client._facets.control import Control
from undeterred.client._facets.imports import Imports
from undeterred.client._facets.progress import Progress
from undeterred.client._facets.site import Site
from undeterred.store.home import Home
from undeterred.store.managing.catalog import Catalog
from undeterred.store.managing.checkpoints import Checkpoints
from undeterred.store.managing.deletion import Deletion
from undeterred.store.managing.registry import Registry
from undeterred.store.managing.retention import Retention
from undeterred.store.managing.users import Users
from undeterred.store.managing.workspaces import Workspaces
from undeterred.store.places.folders import Files
from undeterred.store.querying.finding import Finder
from undeterred.store.reading.artifacts import Artifacts
from undeterred.store.reading.media import Media
from undeterred.store.reading.results import Results
from undeterred.store.running.attempts import Attempts
from undeterred.store.store import Store

if TYPE_CHECKING:
    from undeterred.store.remote.users import RemoteUsers


class Facets:
    """Of their methods, the client uses only those that `operations` lists."""

    home: Home
    archives: Archives
    artifacts: Artifacts
    attempts: Attempts
    catalog: Catalog
    checkpoints: Checkpoints
    comparisons: Comparisons
    control: Control
    delete: Deletion
    files: Files
    finder: Finder
    imports: Imports
    media: Media
    progress: Progress
    registry: Registry
    results: Results
    retention: Retention
    site: Site
    users: "Users | RemoteUsers"
    workspaces: Workspaces


class LocalStore(Facets):
    """`served` says that the caller is a server, acting for a client that may be elsewhere."""

    def __init__(self, store: Store, *, served: bool = False) -> None:
        self.home, shown = store.home, store.masked
        self.archives = Archives(store)
        self.artifacts = shown.artifacts
        self.attempts = shown.attempts
        self.catalog = shown.catalog
        self.checkpoints = shown.checkpoints
        self.comparisons = Comparisons(shown)
        self.control = Control(store, served=served)
        self.delete = store.delete
        self.files = shown.files
        self.finder = shown.finder
        self.imports = Imports(store)
        self.media = shown.media
        self.progress = Progress(shown)
        self.registry = store.registry
        self.results = shown.results
        self.retention = shown.retention
        self.site = Site(served=served)
        self.users = store.users
        self.workspaces = store.workspaces
