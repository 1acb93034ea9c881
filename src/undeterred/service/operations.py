"""Every operation that a client can ask for, with the role and the body limit that it has.

An operation refers to the method that carries it out, and has that method's signature. So mypy
checks each call, and refuses a method that is not declared here. The server's routes and the
requests of `RemoteService` are made from the same annotations.
"""

import abc
import collections.abc
import copy
import functools
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import msgspec

from undeterred.archive import exporting, importing
from undeterred.archive.importing import ImportedExperiment
from undeterred.catalog.attempts.attempts import Attempts
from undeterred.catalog.entities.checkpoints import Checkpoints
from undeterred.catalog.entities.deletion import Deletion
from undeterred.catalog.entities.experiments import Catalog
from undeterred.catalog.entities.registry import Registry
from undeterred.catalog.entities.retention import Retention
from undeterred.catalog.entities.users import Role
from undeterred.catalog.entities.workspaces import Workspaces
from undeterred.catalog.queries.finding import Finder
from undeterred.catalog.results.attachments import Artifacts, Media
from undeterred.catalog.results.folders import Files
from undeterred.catalog.results.results import Results
from undeterred.catalog.store import Store
from undeterred.service.archives import Archives
from undeterred.service.comparisons import Comparisons
from undeterred.service.control import Control
from undeterred.service.host import Host
from undeterred.service.imports import Imports
from undeterred.service.progress import Progress
from undeterred.storage.snapshot import MAX_TAR_BYTES
from undeterred.system.home import Home

_Target = TypeVar("_Target")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Group = TypeVar("_Group", bound="Group[Any]")

VIEWER, MEMBER = Role.VIEWER, Role.MEMBER
_UNLIMITED = 2**60
_MAX_CONFIG_BYTES = 2**24  # Each of a config's values comes with a file and a line.


class Operation(Generic[_Target, _Arguments, _Result]):
    """A method that clients may call. An `Iterator` argument or result travels as a stream.

    `role` is the least that a server asks of the caller, and `max_bytes` replaces the server's
    usual limit on a request's body.
    """

    # Its group sets both.
    name: str
    target: Callable[["LocalService"], _Target]

    def __init__(
        self,
        method: Callable[Concatenate[_Target, _Arguments], _Result],
        role: Role,
        max_bytes: int | None = None,
    ) -> None:
        self.method = method
        self.role = role
        self.max_bytes = max_bytes

    def __get__(self, group: "Group[_Target]", owner: type) -> Callable[_Arguments, _Result]:
        return functools.partial(group.service.call, self)

    @property
    def path(self) -> str:
        return f"/store/{self.name}"

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The method's signature, without `self`."""
        whole = inspect.signature(self.method)
        return whole.replace(parameters=list(whole.parameters.values())[1:])

    @functools.cached_property
    def types(self) -> dict[str, Any]:
        """The type of each parameter, and of `return`."""
        return typing.get_type_hints(self.method, include_extras=True)

    @functools.cached_property
    def upload(self) -> str | None:
        """The parameter that is a stream, if one is."""
        return next((name for name in self.signature.parameters if self.item_type(name)), None)

    @functools.cached_property
    def arguments(self) -> type[msgspec.Struct]:
        """The other parameters, as a type to check a request against."""
        fields: list[Any] = [
            (name, self.types[name], *([] if one.default is one.empty else [one.default]))
            for name, one in self.signature.parameters.items()
            if name != self.upload
        ]
        name = self.method.__name__
        return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)

    def item_type(self, name: str) -> Any:
        """The type of the items of a parameter, or of `return`. None if it is no stream."""
        is_stream = typing.get_origin(self.types[name]) is collections.abc.Iterator
        return typing.get_args(self.types[name])[0] if is_stream else None


AnyOperation = Operation[Any, ..., Any]
OPERATIONS: list[AnyOperation] = []


class Group(Generic[_Target]):
    """The operations that are methods of one object, which `target` finds on the store's host."""

    service: "Service"

    def __init__(self, target: Callable[["LocalService"], _Target]) -> None:
        self._target = target

    def __set_name__(self, owner: type, name: str) -> None:
        for member in vars(type(self)).values():
            if isinstance(member, Operation):
                member.name, member.target = f"{name}.{member.method.__name__}", self._target
                OPERATIONS.append(member)

    def __get__(self: _Group, service: "Service", owner: type) -> _Group:
        bound = copy.copy(self)
        bound.service = service
        return bound


class ArchiveOperations(Group[Archives]):
    pack = Operation(Archives.pack, MEMBER)
    unpack = Operation(Archives.unpack, MEMBER, max_bytes=_UNLIMITED)


class ArtifactOperations(Group[Artifacts]):
    find = Operation(Artifacts.find, VIEWER)
    of_trial = Operation(Artifacts.of_trial, VIEWER)


class AttemptOperations(Group[Attempts]):
    of_trial = Operation(Attempts.of_trial, VIEWER)


class CatalogOperations(Group[Catalog]):
    experiment = Operation(Catalog.experiment, VIEWER)
    experiments = Operation(Catalog.experiments, VIEWER)
    trial = Operation(Catalog.trial, VIEWER)
    trials = Operation(Catalog.trials, VIEWER)
    edit_experiment = Operation(Catalog.edit_experiment, MEMBER)


class CheckpointOperations(Group[Checkpoints]):
    get = Operation(Checkpoints.get, VIEWER)
    of_experiment = Operation(Checkpoints.of_experiment, VIEWER)
    of_trial = Operation(Checkpoints.of_trial, VIEWER)
    users = Operation(Checkpoints.users, VIEWER)
    edit_metadata = Operation(Checkpoints.edit_metadata, MEMBER)


class ComparisonOperations(Group[Comparisons]):
    split_warnings = Operation(Comparisons.split_warnings, VIEWER)
    trials = Operation(Comparisons.trials, VIEWER)
    verdict = Operation(Comparisons.verdict, VIEWER)


class ControlOperations(Group[Control]):
    activate = Operation(Control.activate, MEMBER)
    advance_reproduction = Operation(Control.advance_reproduction, MEMBER)
    cancel = Operation(Control.cancel, MEMBER)
    configure = Operation(Control.configure, MEMBER)
    fork = Operation(Control.fork, MEMBER)
    interrupt = Operation(Control.interrupt, MEMBER)
    kill = Operation(Control.kill, MEMBER)
    kill_trial = Operation(Control.kill_trial, MEMBER)
    pause = Operation(Control.pause, MEMBER)
    reopen = Operation(Control.reopen, MEMBER, max_bytes=_MAX_CONFIG_BYTES)
    reproduce = Operation(Control.reproduce, MEMBER)
    submit = Operation(Control.submit, MEMBER, max_bytes=MAX_TAR_BYTES + _MAX_CONFIG_BYTES)
    wait_for_pause = Operation(Control.wait_for_pause, MEMBER)


class DeletionOperations(Group[Deletion]):
    checkpoint = Operation(Deletion.checkpoint, MEMBER)
    checkpoint_files = Operation(Deletion.checkpoint_files, MEMBER)
    experiment = Operation(Deletion.experiment, MEMBER)
    tensorboard_files = Operation(Deletion.tensorboard_files, MEMBER)


class FileOperations(Group[Files]):
    describe = Operation(Files.describe, VIEWER, max_bytes=2**24)
    digests = Operation(Files.digests, VIEWER)
    latest_folders = Operation(Files.latest_folders, VIEWER)
    locate = Operation(Files.locate, VIEWER)
    model_dir = Operation(Files.model_dir, VIEWER)
    read = Operation(Files.read, VIEWER)
    read_code = Operation(Files.read_code, VIEWER)
    working = Operation(Files.working, VIEWER)


class FinderOperations(Group[Finder]):
    page = Operation(Finder.page, VIEWER)
    table = Operation(Finder.table, VIEWER)


class HostOperations(Group[Host]):
    slots = Operation(Host.slots, VIEWER)
    # The site's defaults may hold secrets.
    inspect = Operation(Host.inspect, MEMBER, max_bytes=_MAX_CONFIG_BYTES)
    resolve = Operation(Host.resolve, MEMBER, max_bytes=_MAX_CONFIG_BYTES)


class ImportOperations(Group[Imports]):
    runs = Operation(Imports.runs, VIEWER)
    add_checkpoints = Operation(Imports.add_checkpoints, MEMBER, max_bytes=_UNLIMITED)
    add_events = Operation(Imports.add_events, MEMBER, max_bytes=_UNLIMITED)
    in_the_way = Operation(Imports.in_the_way, MEMBER)


class MediaOperations(Group[Media]):
    data = Operation(Media.data, VIEWER)
    latest = Operation(Media.latest, VIEWER)
    of_trial = Operation(Media.of_trial, VIEWER)


class ProgressOperations(Group[Progress]):
    count_trials = Operation(Progress.count_trials, VIEWER)
    leaders = Operation(Progress.leaders, VIEWER)
    validations_after = Operation(Progress.validations_after, VIEWER)
    cursor = Operation(Progress.cursor, MEMBER)
    news = Operation(Progress.news, MEMBER)


class RegistryOperations(Group[Registry]):
    all = Operation(Registry.all, VIEWER)
    get = Operation(Registry.get, VIEWER)
    version = Operation(Registry.version, VIEWER)
    versions = Operation(Registry.versions, VIEWER)
    create = Operation(Registry.create, MEMBER)
    delete = Operation(Registry.delete, MEMBER)
    delete_version = Operation(Registry.delete_version, MEMBER)
    edit = Operation(Registry.edit, MEMBER)
    edit_version = Operation(Registry.edit_version, MEMBER)
    register = Operation(Registry.register, MEMBER)


class ResultOperations(Group[Results]):
    logs = Operation(Results.logs, VIEWER)
    report_groups = Operation(Results.report_groups, VIEWER)
    reports = Operation(Results.reports, VIEWER)
    reports_with_batches = Operation(Results.reports_with_batches, VIEWER)
    resumes = Operation(Results.resumes, VIEWER)
    resumes_in = Operation(Results.resumes_in, VIEWER)
    series = Operation(Results.series, VIEWER)
    series_by_id = Operation(Results.series_by_id, VIEWER)
    series_groups = Operation(Results.series_groups, VIEWER)
    series_names = Operation(Results.series_names, VIEWER)
    series_summaries = Operation(Results.series_summaries, VIEWER)
    splits = Operation(Results.splits, VIEWER)


class RetentionOperations(Group[Retention]):
    doomed = Operation(Retention.doomed, VIEWER)
    apply = Operation(Retention.apply, MEMBER)
    set_counts = Operation(Retention.set_counts, MEMBER)


class WorkspaceOperations(Group[Workspaces]):
    all = Operation(Workspaces.all, VIEWER)
    get = Operation(Workspaces.get, VIEWER)
    project = Operation(Workspaces.project, VIEWER)
    project_named = Operation(Workspaces.project_named, VIEWER)
    projects = Operation(Workspaces.projects, VIEWER)
    create = Operation(Workspaces.create, MEMBER)
    create_project = Operation(Workspaces.create_project, MEMBER)
    delete = Operation(Workspaces.delete, MEMBER)
    delete_project = Operation(Workspaces.delete_project, MEMBER)
    edit_project = Operation(Workspaces.edit_project, MEMBER)


class Service(abc.ABC):
    """A store as clients use it, whether it is on this machine or behind a server.

    Whatever shows results to a person reads them from the masked store.
    """

    home: Home

    archives = ArchiveOperations(lambda local: Archives(local.store))
    artifacts = ArtifactOperations(lambda local: local.store.masked.artifacts)
    attempts = AttemptOperations(lambda local: local.store.masked.attempts)
    catalog = CatalogOperations(lambda local: local.store.masked.catalog)
    checkpoints = CheckpointOperations(lambda local: local.store.masked.checkpoints)
    comparisons = ComparisonOperations(lambda local: Comparisons(local.store.masked))
    control = ControlOperations(lambda local: Control(local.store, served=local.served))
    delete = DeletionOperations(lambda local: local.store.delete)
    files = FileOperations(lambda local: local.store.masked.files)
    finder = FinderOperations(lambda local: local.store.masked.finder)
    host = HostOperations(lambda local: Host(served=local.served))
    imports = ImportOperations(lambda local: Imports(local.store))
    media = MediaOperations(lambda local: local.store.masked.media)
    progress = ProgressOperations(lambda local: Progress(local.store.masked))
    registry = RegistryOperations(lambda local: local.store.registry)
    results = ResultOperations(lambda local: local.store.masked.results)
    retention = RetentionOperations(lambda local: local.store.masked.retention)
    workspaces = WorkspaceOperations(lambda local: local.store.workspaces)

    @abc.abstractmethod
    def call(self, operation: AnyOperation, /, *args: Any, **kwargs: Any) -> Any:
        """Carry out an operation where the store is."""

    @abc.abstractmethod
    def export_archive(self, experiment_ids: list[int], path: Path) -> None:
        """Write experiments to a new file on the caller's machine."""

    @abc.abstractmethod
    def import_archive(self, path: Path) -> list[ImportedExperiment]:
        """Add the experiments in a file on the caller's machine."""


class LocalService(Service):
    """The service of a store that this process has open. A server's is `served`."""

    def __init__(self, store: Store, *, served: bool = False) -> None:
        self.home = store.home
        self.store: Store = store
        self.served: bool = served

    def call(self, operation: AnyOperation, /, *args: Any, **kwargs: Any) -> Any:
        # By name, since a masked target may override the method.
        return getattr(operation.target(self), operation.method.__name__)(*args, **kwargs)

    def export_archive(self, experiment_ids: list[int], path: Path) -> None:
        exporting.export(self.store, experiment_ids, path)

    def import_archive(self, path: Path) -> list[ImportedExperiment]:
        return importing.import_archive(self.store, path)
