"""Which keys hold credentials, and how to hide them."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from undeterred.system.masking import MASK, Masker, masked_assignment, secrets_in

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


def masked(config_dict: Mapping[str, Any], known: Iterable[str] = ()) -> dict[str, Any]:
    """Copy a written or resolved config, with its secrets and the `known` ones hidden."""
    shown = as_stored(config_dict)
    for assignments in _variable_lists(shown):
        assignments[:] = [masked_assignment(a) if isinstance(a, str) else a for a in assignments]
    for holder, key in _callback_urls(shown):
        holder[key] = MASK
    return dict(Masker({}, known=[*known, *secrets_of(config_dict)]).value(shown))


def as_stored(config_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a config without its storage and registry credentials, which no trial is given."""
    return _masked(config_dict, ())


def secrets_of(config_dict: Mapping[str, Any]) -> set[str]:
    """Return the secret texts of a written or resolved config."""
    found = [*secrets_in(config_dict), *(_at(config_dict, path) for path in _SECRET_PATHS)]
    found += (holder[key] for holder, key in _callback_urls(config_dict))
    return {text for text in found if isinstance(text, str) and MASK not in text}


def may_hold_secret(path: tuple[str, ...], text: str) -> bool:
    """Whether `text`, as the YAML for the setting at `path`, is better not repeated."""
    is_named = path[0] == "callbacks" or any(one[: len(path)] == path for one in _SECRET_PATHS)
    return is_named or bool(secrets_in(text, ".".join(path[-2:])))


def _at(value: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _variable_lists(config_dict: Mapping[str, Any]) -> list[list[Any]]:
    """They are written as one list, or as one for each kind of device."""
    variables = _at(config_dict, ("environment", "environment_variables"))
    lists = variables.values() if isinstance(variables, Mapping) else [variables]
    return [each for each in lists if isinstance(each, list)]


def _callback_urls(config_dict: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of each URL among the callbacks' arguments."""

    def within(holder: Any) -> Iterator[tuple[Any, Any]]:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                yield from within(value)
            elif isinstance(value, str) and _URL.match(value):
                yield holder, key

    return within([config_dict.get("callbacks")])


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
