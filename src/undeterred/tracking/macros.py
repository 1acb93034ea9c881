"""The macros, such as `${args}`, by which an entrypoint is given a trial's hyperparameters."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from undeterred.errors import InvalidExperimentException, suggestion

# Each of these stands for any number of arguments, and every other macro for one piece of text.
MANY = ("args", "args_no_hyphens", "args_no_boolean_flags")
_ONE = "hparams."
MACRO = re.compile(rf"\$\{{({'|'.join(MANY)}|args_json|hparams\.[^{{}}]+)\}}")


def expand(macro: str, hparams: Mapping[str, Any]) -> list[str]:
    """The arguments that a macro stands for. Nested hyperparameters get dotted names."""
    leaves = [
        (name, value)
        for name, value in _named(hparams)
        if not (isinstance(value, Mapping) and value)
    ]
    match macro:
        case "args":
            return [f"--{name}={_text(value)}" for name, value in leaves]
        case "args_no_hyphens":  # For Hydra, which would take `None` for text.
            return [f"{name}={'null' if value is None else _text(value)}" for name, value in leaves]
        case "args_no_boolean_flags":
            return [
                f"--{name}" if value is True else f"--{name}={_text(value)}"
                for name, value in leaves
                if value is not False
            ]
        case "args_json":
            return [json.dumps(hparams)]
    known, name = dict(_named(hparams)), macro.removeprefix(_ONE)
    if name not in known:
        raise _unknown(name, known)
    return [_text(known[name])]


def passes(entrypoint: str | Sequence[str], name: str) -> bool:
    """Whether an entrypoint's macros hand the program the hyperparameter of this dotted name."""
    return any(
        not macro.startswith(_ONE) or f"{_ONE}{name}.".startswith(f"{macro}.")
        for macro in _macros_in(entrypoint)
    )


def require_hyperparameters(entrypoint: str | Sequence[str], space: Mapping[str, Any]) -> None:
    """Refuse a `${hparams.NAME}` that no trial of a resolved search space will have."""
    known = dict(_entries(space))
    for macro in _macros_in(entrypoint):
        name = macro.removeprefix(_ONE)
        # A group may be named, and so may a part of a value that is a dict.
        is_known = any(
            f"{a}.".startswith(f"{b}.") for k in known for a, b in ((k, name), (name, k))
        )
        if macro.startswith(_ONE) and not is_known:
            raise _unknown(name, known)


def constants(space: Mapping[str, Any]) -> list[str]:
    """The dotted names of the entries of a resolved search space that have one value."""
    return [name for name, entry in _entries(space) if entry.get("type") == "const"]


def _macros_in(entrypoint: str | Sequence[str]) -> list[str]:
    if not isinstance(entrypoint, str):
        return [macro for word in entrypoint for macro in MACRO.findall(word)]
    return [macro for macro in re.findall(rf"\\.|{MACRO.pattern}", entrypoint) if macro]


def _entries(space: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, entry in space.items():
        if not isinstance(entry, Mapping):
            yield f"{prefix}{key}", {"type": "const"}
        elif isinstance(entry.get("type"), str):
            yield f"{prefix}{key}", entry
        else:
            yield from _entries(entry, f"{prefix}{key}.")


def _named(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every section and every value, under its dotted name."""
    for key, value in section.items():
        yield f"{prefix}{key}", value
        if isinstance(value, Mapping):
            yield from _named(value, f"{prefix}{key}.")


def _text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | Mapping) else str(value)


def _unknown(name: str, known: Mapping[str, Any]) -> InvalidExperimentException:
    return InvalidExperimentException(
        f"The entrypoint has ${{{_ONE}{name}}}, but there is no such hyperparameter. "
        f"{suggestion(name, list(known))}"
    )
