"""Locations: how the catalog names a folder or a place in a bucket, and how a setting gives one."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.store.buckets import keys, services, session
from undeterred.store.buckets.address import PREFIXES, SCHEMES, Address
from undeterred.store.buckets.bucket import Bucket
from undeterred.store.home import Home
from undeterred.store.local import LocalFolder
from undeterred.store.place import Place

IN_THE_STORE = "checkpoints"

Setting = str | os.PathLike[str] | Mapping[str, Any]


def is_url(location: str) -> bool:
    """Whether a location in the catalog lies in a bucket. Any other is a folder's path."""
    return location.startswith(PREFIXES)


def place(home: Home, location: str, *, for_a_run: bool = False) -> Place:
    """A run waits out an outage, where anything else fails at once."""
    if not is_url(location):
        return LocalFolder(home, location)
    patience = session.patience_of_a_run() if for_a_run else 0
    return Bucket(home, Address.of_location(location), patience)


def check(setting: Setting) -> None:
    """Refuse what could not work anywhere, without reaching for it."""
    _read(setting)


def tried_out(home: Home, setting: Setting) -> str:
    """The location that a setting names, once it has taken a file. Its keys are then kept."""
    named, given = _read(setting)
    if isinstance(named, str):
        LocalFolder(home, named).try_out()
        return named
    address, given = keys.revealed(home, named, given)
    Bucket(home, address, given=given).try_out()
    return address.location


def for_checkpoints(setting: Setting) -> str:
    """The location that a script names. A bucket is tried out, unless a server keeps its files."""
    named, _ = _read(setting)
    if isinstance(named, str):
        return named
    home = Home.from_environment()
    return named.location if home.url else tried_out(home, setting)


def for_artifacts(output_uri: str | os.PathLike[str]) -> str:
    return for_checkpoints(os.fspath(output_uri))


def _read(setting: Setting) -> tuple[str | Address, keys.Keys]:
    """A folder's path is absolute, or relative to the store."""
    if not isinstance(setting, Mapping):
        text = os.fspath(setting)
        if "://" not in text or text.startswith("file://"):
            return _absolute(Path(text.removeprefix("file://"))), {}
        address, given = Address.of_url(text), {}
    elif (kind := setting.get("type")) in SCHEMES:
        address, given = Address.of_setting(setting), keys.written_in(setting)
    elif kind is None:
        return IN_THE_STORE, {}
    elif kind == "shared_fs":
        return _absolute(Path(setting["host_path"], setting.get("storage_path") or "")), {}
    elif kind == "directory":
        return _absolute(Path(setting["container_path"])), {}
    else:
        raise InvalidExperimentException(
            f"checkpoint_storage of type {kind} is not supported. Use shared_fs, directory, s3, "
            "gcs or azure, or leave it out to keep checkpoints in the store."
        )
    services.require(address)
    return address, given


def _absolute(path: Path) -> str:
    return str(path.expanduser().absolute())
