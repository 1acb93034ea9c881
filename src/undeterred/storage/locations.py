"""Locations: how the catalog names a folder or a place in a bucket, and how a setting gives one."""

import os
from collections.abc import Mapping
from pathlib import Path

from undeterred.errors import InvalidExperimentException
from undeterred.storage.backend import Setting, StorageBackend
from undeterred.storage.buckets import PREFIXES, SCHEMES
from undeterred.storage.local import LocalFolder
from undeterred.system import permissions
from undeterred.system.home import IN_THE_STORE, Home


def is_url(location: str) -> bool:
    """Whether a location in the catalog lies in a bucket. Any other is a folder's path."""
    return location.startswith(PREFIXES)


def backend(home: Home, location: str, *, for_a_run: bool = False) -> StorageBackend:
    """Return a location's backend. One `for_a_run` retries outages, and any other fails at once."""
    if not is_url(location):
        return LocalFolder(home, location)
    from undeterred.storage.buckets import settings

    return settings.bucket_at(home, location, for_a_run)


def check(setting: Setting) -> str:
    """Validate a setting without reaching its storage, and return the location that it names."""
    if folder := _folder(setting):
        return folder
    from undeterred.storage.buckets import settings

    return settings.location_of(setting)


def tried_out(home: Home, setting: Setting) -> str:
    """Test that a setting's storage takes a file, keep its keys, and return its location."""
    if folder := _folder(setting):
        LocalFolder(home, folder).try_out()
        return folder
    from undeterred.storage.buckets import settings

    return settings.tried_out(home, setting)


def for_checkpoints(setting: Setting) -> str:
    """The location that a script names. A bucket is tried out, unless a server keeps its files."""
    location = check(setting)
    if is_url(location) and not (home := Home.from_environment()).url:
        permissions.create(home)
        return tried_out(home, setting)
    return location


def for_artifacts(output_uri: str | os.PathLike[str]) -> str:
    return for_checkpoints(os.fspath(output_uri))


def _folder(setting: Setting) -> str | None:
    """Its path is absolute, or relative to the store. There is none if a bucket is meant."""
    if not isinstance(setting, Mapping):
        text = os.fspath(setting)
        is_a_path = "://" not in text or text.startswith("file://")
        return _absolute(Path(text.removeprefix("file://"))) if is_a_path else None
    if (kind := setting.get("type")) in SCHEMES:
        return None
    if kind is None:
        return IN_THE_STORE
    if kind == "shared_fs":
        return _absolute(Path(setting["host_path"], setting.get("storage_path") or ""))
    if kind == "directory":
        return _absolute(Path(setting["container_path"]))
    raise InvalidExperimentException(
        f"checkpoint_storage of type {kind} is not supported. Use shared_fs, directory, s3, "
        "gcs or azure, or leave it out to keep checkpoints in the store."
    )


def _absolute(path: Path) -> str:
    return str(path.expanduser().absolute())
