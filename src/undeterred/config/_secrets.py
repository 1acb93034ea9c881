"""Which keys hold credentials, and how to hide them."""

import copy
import re
from collections.abc import Iterator, Mapping
from typing import Any

from undeterred._masking import MASK, VARIABLE_REFERENCE, is_secret, masked_assignment

STORAGE_SECRETS = ("access_key", "secret_key", "connection_string", "credential")
_REGISTRY_SECRETS = ("username", "password", "auth", "identitytoken", "registrytoken")
_SECRET_PATHS = frozenset(
    [
        *(
            (section, key)
            for section in ("checkpoint_storage", "tensorboard_storage", "data_layer")
            for key in STORAGE_SECRETS
        ),
        *(("environment", "registry_auth", key) for key in _REGISTRY_SECRETS),
        ("integrations", "pachyderm", "dataset", "token"),
    ]
)

# A webhook's address is its credential.
_URL = re.compile(r"\s*https?://", re.IGNORECASE)


def masked(config_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a written or resolved config, with its credentials and secret variables hidden."""
    shown = as_stored(config_dict)
    for assignments in _variable_lists(shown):
        assignments[:] = [masked_assignment(a) if isinstance(a, str) else a for a in assignments]
    for holder, key in _callback_secrets(shown):
        holder[key] = MASK
    return shown


def as_stored(config_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without storage and registry credentials. Other secrets stay, as trials need them."""
    return _masked(config_dict, ())


def secrets_of(resolved: Mapping[str, Any]) -> Iterator[str]:
    for path in _SECRET_PATHS:
        if isinstance(value := _at(resolved, path), str):
            yield value
    yield from (holder[key] for holder, key in _callback_secrets(resolved))
    for assignments in _variable_lists(resolved):
        yield from (v for name, _, v in (a.partition("=") for a in assignments) if is_secret(name))


def may_hold_secret(path: tuple[str, ...]) -> bool:
    return path[0] == "callbacks" or any(secret[: len(path)] == path for secret in _SECRET_PATHS)


def _at(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _variable_lists(config_dict: Mapping[str, Any]) -> list[list[Any]]:
    """They are written as one list, or as one for each kind of device."""
    variables = _at(config_dict, ("environment", "environment_variables"))
    lists = variables.values() if isinstance(variables, Mapping) else [variables]
    return [each for each in lists if isinstance(each, list)]


def _callback_secrets(config_dict: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """The container and the key of each URL, and of each text under a secret's name."""

    def within(holder: Any, name: str) -> Iterator[tuple[Any, Any]]:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            own_name = key if isinstance(key, str) else name
            if isinstance(value, dict | list):
                yield from within(value, own_name)
            elif isinstance(value, str) and _is_secret_argument(own_name, value):
                yield holder, key

    return within([config_dict.get("callbacks")], "")


def _is_secret_argument(name: str, text: str) -> bool:
    return bool(_URL.match(text)) or (is_secret(name) and not VARIABLE_REFERENCE.fullmatch(text))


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
