"""Every method that a client may call through a server, and who may call it.

The server's routes and `RemoteStore` are both made from this table and the methods' annotations.
An `Iterator`, as an argument or a result, travels as a stream.
"""

import collections.abc
import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from undeterred.catalog.entities.users import Role
from undeterred.service.store import Service

# For each facet, the methods that only read, which viewers may call, and those for members.
_TABLE = {
    "archives": ("", "pack unpack"),
    "artifacts": ("find of_trial", ""),
    "attempts": ("of_trial", ""),
    "catalog": ("experiment experiments trial trials", "edit_experiment"),
    "checkpoints": ("get of_experiment of_trial users", "edit_metadata"),
    "comparisons": ("split_warnings trials verdict", ""),
    "control": (
        "",
        "activate advance_reproduction cancel configure fork interrupt kill kill_trial pause "
        "reopen reproduce submit wait_for_pause",
    ),
    "delete": ("", "checkpoint checkpoint_files experiment tensorboard_files"),
    "files": ("describe digests latest_folders locate model_dir read read_code working", ""),
    "finder": ("page table", ""),
    "imports": ("", "add_checkpoints add_events in_the_way"),
    "media": ("data latest of_trial", ""),
    "progress": ("count_trials leaders validations_after", "cursor news"),
    "registry": (
        "all get version versions",
        "create delete delete_version edit edit_version register",
    ),
    "results": (
        "logs report_groups reports reports_with_batches resumes resumes_in series series_by_id "
        "series_groups series_names series_summaries splits",
        "",
    ),
    "retention": ("doomed", "apply set_counts"),
    "site": ("slots", "inspect resolve"),  # The site's defaults may hold secrets.
    "workspaces": (
        "all get project project_named projects",
        "create create_project delete delete_project edit_project",
    ),
}


@dataclass(frozen=True)
class Operation:
    facet: str
    method: str
    role: Role

    @property
    def name(self) -> str:
        return f"{self.facet}.{self.method}"

    @property
    def path(self) -> str:
        return f"/store/{self.name}"

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(Service.__annotations__[self.facet], self.method)
        return function

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """Without `self`."""
        whole = inspect.signature(self.function)
        return whole.replace(parameters=list(whole.parameters.values())[1:])

    @functools.cached_property
    def types(self) -> dict[str, Any]:
        """Of each parameter, and of `return`."""
        return typing.get_type_hints(self.function, include_extras=True)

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
        return msgspec.defstruct(self.method, fields, kw_only=True, forbid_unknown_fields=True)

    def item_type(self, name: str) -> Any:
        """Of the stream that a parameter, or `return`, is. None if it is no stream."""
        is_stream = typing.get_origin(self.types[name]) is collections.abc.Iterator
        return typing.get_args(self.types[name])[0] if is_stream else None


OPERATIONS = [
    Operation(facet, method, role)
    for facet, by_role in _TABLE.items()
    for role, methods in zip((Role.VIEWER, Role.MEMBER), by_role, strict=True)
    for method in methods.split()
]
