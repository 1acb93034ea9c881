"""Which keys hold credentials, and how to hide them."""

import copy
from collections.abc import Mapping
from typing import Any

MASK = "********"

_STORAGE_SECRETS = ("access_key", "secret_key", "connection_string", "credential")
_REGISTRY_SECRETS = ("username", "password", "auth", "identitytoken", "registrytoken")
_SECRET_PATHS = frozenset(
    [
        *(
            (section, key)
            for section in ("checkpoint_storage", "tensorboard_storage", "data_layer")
            for key in _STORAGE_SECRETS
        ),
        *(("environment", "registry_auth", key) for key in _REGISTRY_SECRETS),
        ("integrations", "pachyderm", "dataset", "token"),
    ]
)


def masked(config_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a written or resolved config, with its storage and registry credentials hidden."""
    return _masked(config_dict, ())


def may_hold_secret(path: tuple[str, ...]) -> bool:
    return any(secret[: len(path)] == path for secret in _SECRET_PATHS)


def _masked(section: Mapping[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in section.items():
        if (*path, key) in _SECRET_PATHS and value is not None:
            result[key] = MASK
        elif isinstance(value, Mapping):
            result[key] = _masked(value, (*path, key))
        else:
            result[key] = copy.deepcopy(value)
    return result
