"""Read hyperparameters from whatever holds them, keeping their types and their nesting."""

import argparse
import dataclasses
import inspect
import types
from collections.abc import Mapping, MutableSequence
from typing import Any

from undeterred.tracking.values import plain


def as_dict(holder: Any) -> dict[str, Any]:
    """A value that JSON has no type for, such as a model or a function, is kept as its `repr`."""
    fields = holder if isinstance(holder, Mapping) else _fields(holder)
    converted: dict[str, Any] = plain(fields, fallback=_section_or_text)
    return converted


def _fields(holder: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(holder) and not isinstance(holder, type):
        return {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}
    if isinstance(holder, tuple) and hasattr(holder, "_fields"):
        return dict(zip(holder._fields, holder, strict=True))
    if not hasattr(holder, "__dict__"):
        if slots := [n for n in dir(holder) if _is_a_setting_in_a_slot(holder, n)]:
            return {name: getattr(holder, name) for name in slots}
        raise TypeError(
            "Hyperparameters come as a dict, a Namespace, a dataclass or an object with "
            f"attributes, not as {type(holder).__name__}."
        )
    # Settings are often written as the attributes of a class.
    owners = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
    if hasattr(holder, "model_dump"):
        owners = (holder,)
    return {
        name: value
        for owner in reversed(owners)
        for name, value in vars(owner).items()
        if not name.startswith("_")
        and not (isinstance(owner, type) and (inspect.isroutine(value) or _is_computed(value)))
    }


def _is_a_setting_in_a_slot(holder: Any, name: str) -> bool:
    is_slot = inspect.ismemberdescriptor(getattr(type(holder), name, None))
    return is_slot and not name.startswith("_") and hasattr(holder, name)


def _is_computed(attribute: Any) -> bool:
    return hasattr(type(attribute), "__get__")


def _section_or_text(value: Any) -> Any:
    if isinstance(value, MutableSequence):  # Such as a list in a Hydra config.
        return plain(list(value), fallback=_section_or_text)
    is_section = isinstance(value, argparse.Namespace | types.SimpleNamespace) or (
        not isinstance(value, type)
        and (dataclasses.is_dataclass(value) or hasattr(value, "model_dump"))
    )
    return as_dict(value) if is_section else plain(repr(value))
