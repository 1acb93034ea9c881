"""The credentials that configs gave for buckets. They are kept beside the catalog, never in it."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred.errors import InvalidExperimentException, StorageError
from undeterred.storage.buckets import PREFIXES
from undeterred.storage.buckets.address import Address
from undeterred.system.disk import writing_to
from undeterred.system.home import Home
from undeterred.system.masking import MASK
from undeterred.system.secrets import write_private

Keys = dict[str, str]
_ByLocation = dict[str, Keys]

# What each service's own library reads, apart from paths, which mean nothing on another machine.
_AMBIENT = {
    "s3": (
        *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"),
        *("AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED"),
    ),
    "gs": ("STORAGE_EMULATOR_HOST",),
    "az": ("AZURE_STORAGE_",),
}


def written_in(setting: Mapping[str, Any]) -> Keys:
    """Return the credentials in a setting. In a config that has been stored, each is `MASK`."""
    from undeterred.config.secrets import STORAGE_SECRETS  # It brings pydantic.

    keys = {name: str(setting[name]) for name in STORAGE_SECRETS if setting.get(name)}
    if ("access_key" in keys) != ("secret_key" in keys):
        raise InvalidExperimentException("Give both access_key and secret_key, or neither.")
    return keys


def keep(home: Home, address: Address, keys: Keys) -> None:
    """Store keys for everything under `address`, in place of any that it had."""
    with writing_to(home.buckets):
        home.buckets.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(note_on(home, address, "keys"), msgspec.json.encode({address.location: keys}))


def find(home: Home, address: Address) -> _ByLocation:
    """Return the keys of the nearest address that holds `address`, by that one's location."""
    for holder in address.lineage():
        if keys := _handed_down(holder):
            return {holder.location: keys}
        if kept := _read(note_on(home, holder, "keys")):
            return kept
    return {}


def revealed(home: Home, address: Address, written: Keys) -> tuple[Address, Keys]:
    """Put the kept keys in place of those that a stored config hides.

    A hidden connection string hides its account too, so that is found by the container.
    """
    if MASK not in written.values():
        return address, written
    if "connection_string" in written:
        everything = (pair for path in home.buckets.glob("*.keys") for pair in _read(path).items())
        held = ((Address.of_location(location), keys) for location, keys in everything)
        found = [pair for pair in held if str(pair[0]) == str(address)]
    else:
        found = [(address, keys) for keys in find(home, address).values()]
    if len(found) != 1 or written.keys() != found[0][1].keys():
        raise InvalidExperimentException(
            f"This store cannot tell which keys {MASK} stands for at {address}. "
            f"Write out checkpoint_storage's {' and '.join(written)}."
        )
    address, kept = found[0]
    return address, {name: kept[name] if key == MASK else key for name, key in written.items()}


def environment(home: Home, locations: Iterable[str]) -> dict[str, str]:
    """The variables with which a process that has no sight of the store reaches these locations."""
    addresses = [Address.of_location(one) for one in locations if one.startswith(PREFIXES)]
    ambient = tuple(name for address in addresses for name in _AMBIENT[address.scheme])
    variables = {name: value for name, value in os.environ.items() if name.startswith(ambient)}
    for address in addresses:
        for holder, keys in find(home, address).items():
            variables |= {_stem(holder) + name.upper(): key for name, key in keys.items()}
    return variables


def note_on(home: Home, address: Address, subject: str) -> Path:
    return home.buckets / f"{_digest(address.location)}.{subject}"


def _digest(location: str) -> str:
    return hashlib.sha256(location.encode()).hexdigest()[:32]


def _stem(location: str) -> str:
    """Each key has a variable of its own, named as a secret is, so that logs hide it."""
    return f"UNDETERRED_BUCKET_{_digest(location).upper()}_"


def _handed_down(address: Address) -> Keys:
    stem = _stem(address.location)
    return {n.removeprefix(stem).lower(): v for n, v in os.environ.items() if n.startswith(stem)}


def _read(path: Path) -> _ByLocation:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_ByLocation)
    except (FileNotFoundError, PermissionError):  # Another user of the store brings their own.
        return {}
    except msgspec.DecodeError:
        raise StorageError(f"The keys in {path} are malformed. Remove it.") from None
