"""ClearML's flat, sectioned parameters, as a view of nested hyperparameters."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from undeterred.tracking import settings

# ClearML's own sections. The first is the top level here, and the tracker spells the other.
_GENERAL = "General"
_ARGS, _TRACKED_ARGS = "Args", "args"


class WatchedDict(dict[Any, Any]):
    """A copy of a dict that calls `changed` after each write, at any depth."""

    def __init__(self, values: Mapping[Any, Any], changed: Callable[[], None]) -> None:
        self._changed = changed
        super().__init__(self._watched(values))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as one in a checkpoint, must load without the task."""
        return dict, (dict(self),)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.update({key: value})

    def __ior__(self, values: Any) -> "WatchedDict":  # type: ignore[misc]
        self.update(values)
        return self

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *values: Any, **more: Any) -> None:
        super().update(self._watched(dict(*values, **more)))
        self._changed()

    def _watched(self, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {
            key: WatchedDict(value, self._changed) if isinstance(value, dict) else value
            for key, value in values.items()
        }


def watched(values: Mapping[Any, Any], record: Callable[[dict[Any, Any]], None]) -> WatchedDict:
    """A copy of the values, which is recorded again after each write to it."""
    copy: WatchedDict = WatchedDict(values, lambda: record(copy))
    return copy


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, under its path with slashes."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def series_name(title: str, series: str) -> str:
    """The name of the series that a scalar of ClearML's is stored in."""
    return str(title) if title == series else f"{title}/{series}"


def section(name: str | None) -> str | None:
    """Where in the hyperparameters a section of ClearML's is."""
    return {_GENERAL: None, _ARGS: _TRACKED_ARGS}.get(name, name) if name else None


def nested(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """`{"Data/size": 1, "General/lr": 2}` as `{"Data": {"size": 1}, "lr": 2}`."""
    tree: dict[str, Any] = {}
    for name, value in flattened(settings.as_dict(parameters)):
        *parents, leaf = path(name)
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree


def path(name: str) -> list[str]:
    """The keys that lead to a parameter such as `General/lr`."""
    first, *rest = name.split("/")
    if not rest:
        return [first]
    return [start, *rest] if (start := section(first)) else rest


def in_sections(hparams: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in hparams.items():
        if isinstance(value, Mapping):
            sections.setdefault(_ARGS if key == _TRACKED_ARGS else key, {}).update(value)
        else:
            sections.setdefault(_GENERAL, {})[key] = value
    return sections


def as_text(value: Any) -> Any:
    """Parameters as strings, which is how ClearML gives them unless it is asked to cast."""
    if isinstance(value, Mapping):
        return {key: as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return json.dumps(value)
    return "" if value is None else str(value)
