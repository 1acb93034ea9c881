"""A store as the client sees it."""

from typing import TYPE_CHECKING

from undeterred.catalog.attempts.attempts import Attempts
from undeterred.catalog.entities.checkpoints import Checkpoints
from undeterred.catalog.entities.deletion import Deletion
from undeterred.catalog.entities.experiments import Catalog
from undeterred.catalog.entities.registry import Registry
from undeterred.catalog.entities.retention import Retention
from undeterred.catalog.entities.users import Users
from undeterred.catalog.entities.workspaces import Workspaces
from undeterred.catalog.queries.finding import Finder
from undeterred.catalog.results.attachments import Artifacts, Media
from undeterred.catalog.results.folders import Files
from undeterred.catalog.results.results import Results
from undeterred.catalog.store import Store
from undeterred.service.archives import Archives
from undeterred.service.comparisons import Comparisons
from undeterred.service.control import Control
from undeterred.service.host import Site
from undeterred.service.imports import Imports
from undeterred.service.progress import Progress
from undeterred.system.home import Home

if TYPE_CHECKING:
    from undeterred.service.users import RemoteUsers


class Service:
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


class LocalStore(Service):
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
