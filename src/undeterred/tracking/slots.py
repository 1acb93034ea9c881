"""Find where a script's settings object keeps a hyperparameter, and put another value there."""

import contextlib
import enum
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from undeterred.tracking import settings

_ABSENT = object()
_NO_SECTION = (str, bytes, int, float, list, type(None), os.PathLike, enum.Enum)


class Slot:
    """One setting. `owners` leads from the settings object to the section that holds `key`."""

    def __init__(self, owners: list[Any], key: str) -> None:
        self.owners = owners
        self.key = key

    @property
    def held(self) -> Any:
        return _get(self.owners[-1], self.key)

    @property
    def is_section(self) -> bool:
        return not isinstance(self.held, _NO_SECTION)

    @property
    def neighbours(self) -> set[str]:
        """The keys of the plain values beside it, none of which can lead back to it."""
        owner = self.owners[-1]
        values = owner if type(owner) is dict else getattr(owner, "__dict__", {})
        return {k for k, v in values.items() if isinstance(v, _NO_SECTION) and k != self.key}

    def holds(self, value: Any) -> bool:
        """Whether it has this value, be it as text, as a member of an enum or in a tuple."""
        held = self.held
        if isinstance(held, enum.Enum) and value in (held.name, held.value):
            return True
        if isinstance(held, str) and not isinstance(value, str):
            with contextlib.suppress(ValueError):
                return held == str(value) or float(held) == value
        if isinstance(held, tuple | set | frozenset) and isinstance(value, list):
            with contextlib.suppress(TypeError):
                if held == _like(held, value):
                    return True
        stored = settings.stored(held)
        return bool(stored == value) or repr(stored) == repr(value)  # As text, NaN equals itself.

    def put(self, value: Any) -> bool:
        """Write a value in the type of the one that it replaces. Return whether that worked."""
        owner = self.owners[-1]
        # Frozen and validated objects each refuse with an error of their own.
        with contextlib.suppress(Exception):
            if _has_item(owner, self.key):
                owner[self.key] = _like(self.held, value)
            else:
                setattr(owner, self.key, _like(self.held, value))
                # An attribute may only hide the old value, which a private dict still serves.
                inner = settings.served(owner).get(self.key, self.held)
                if settings.stored(inner) != settings.stored(self.held):
                    return False
            return self.holds(value) or bool(self.held == _like(self.held, value))
        return False


def find(holder: Any, path: Sequence[str]) -> Slot | None:
    """Find a nested name, also where the holder has it as one key, such as `optimizer.lr`."""
    for length in range(1, len(path) + 1):
        names = [separator.join(path[:length]) for separator in "./"]
        for key in dict.fromkeys([*names, names[0].replace("-", "_")]):  # As argparse spells it.
            if (held := _get(holder, key)) is _ABSENT:
                continue
            if length == len(path):
                return Slot([holder], key)
            if not isinstance(held, _NO_SECTION) and (inner := find(held, path[length:])):
                return Slot([holder, *inner.owners], inner.key)
    return None


def _get(owner: Any, key: str) -> Any:
    try:
        if _has_item(owner, key):
            return settings.item_of(owner, key)
        held = _ABSENT if isinstance(owner, Mapping) else getattr(owner, key, _ABSENT)
    except Exception:
        return _ABSENT
    return _ABSENT if inspect.ismethod(held) or inspect.isbuiltin(held) else held


def _has_item(owner: Any, key: str) -> bool:
    kind = type(owner)
    return hasattr(kind, "keys") and hasattr(kind, "__getitem__") and key in set(owner.keys())


def _like(held: Any, value: Any) -> Any:
    """Give a config's value the type that the script expects: a tuple, a path or an enum."""
    kind = type(held)
    if isinstance(held, enum.Enum) and value is not None and not isinstance(value, enum.Enum):
        return kind[value] if value in kind.__members__ else kind(value)
    if isinstance(held, os.PathLike) and isinstance(value, str):
        return kind(value)
    if isinstance(held, tuple) and isinstance(value, list):
        return kind(*value) if hasattr(held, "_fields") else tuple(value)
    if isinstance(held, set | frozenset) and isinstance(value, list):
        return kind(value)
    return value
