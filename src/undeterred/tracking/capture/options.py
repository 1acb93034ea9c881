"""What the user has chosen to have captured."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from undeterred.tracking.capture.resources import SECONDS_BETWEEN_REPORTS, SHORTEST_INTERVAL


class Switches(NamedTuple):
    """The kinds of capture. Each is false when it is off, as all are by default."""

    # Whether to record each argument, by name. "*" stands for the others.
    arguments: Mapping[str, bool] | None = None
    git: bool = False
    packages: bool = False
    command: bool = False
    console: bool = False
    # Seconds between reports.
    resources: float = 0
    tensorboard: bool = False
    # Globs of the files to record.
    torch_save: tuple[str, ...] = ()


_WHEN_ON = {"arguments": {"*": True}, "resources": SECONDS_BETWEEN_REPORTS, "torch_save": ("*",)}
_ALSO_TAKES = {
    "arguments": ", or a dict of names to True or False",
    "resources": f", or a number of seconds from {SHORTEST_INTERVAL}",
    "torch_save": ", a glob or a list of globs",
}


def switches(setting: bool | Mapping[str, Any]) -> Switches:
    """Read the `capture` argument of `init`. Switches that a mapping leaves out are on."""
    if isinstance(setting, bool):
        setting = dict.fromkeys(Switches._fields, setting)
    if not isinstance(setting, Mapping):
        raise TypeError(f"capture must be True, False or a dict of switches, not {setting!r}.")
    for name in setting:
        if name not in Switches._fields:
            from undeterred.config.problems import not_a_choice

            raise ValueError(f"A switch of capture {not_a_choice(name, Switches._fields)}")
    return Switches(*(_read(name, setting.get(name, True)) for name in Switches._fields))


def _read(name: str, value: Any) -> Any:
    match name, value:
        case _, True:
            return _WHEN_ON.get(name, True)
        case _, False:
            return Switches._field_defaults[name]
        case "arguments", Mapping() if all(isinstance(item, bool) for item in value.values()):
            return {"*": True, **value}
        case "resources", int() | float() if SHORTEST_INTERVAL <= value < math.inf:
            return value
        case "torch_save", str():
            return (value,)
        case "torch_save", [*globs] if all(isinstance(glob, str) for glob in globs):
            return tuple(globs)
    also = _ALSO_TAKES.get(name, "")
    raise ValueError(f"The capture switch {name} must be True or False{also}, not {value!r}.")
