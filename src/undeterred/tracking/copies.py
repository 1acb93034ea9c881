"""Find a copy of a setting that a script made before `init`, and that it goes on to use.

A trial's value cannot take effect through such a copy. A copy is the very object that the setting
held, under the setting's name, since equal values alone are common and prove nothing.
"""

import contextlib
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from undeterred.tracking import callers
from undeterred.tracking.slots import Slot

_RATE = re.compile(r"(?i)(^|[._/])(lr|learning_rate)$")


def in_use(slot: Slot, before: Any, source: str) -> str | None:
    """Say where the script keeps what a slot held `before`. `source` is the main script's text."""
    if before is None:
        return None
    owner, key = slot.owners[-1], slot.key
    held = [(name, value, _attributes(value)) for name, value in callers.variables()]
    # A dict is often only a record of the settings, which is printed or saved with the weights.
    is_a_record = (
        type(owner) is dict
        and not any(attributes is owner for _, _, attributes in held)
        and not callers.will_look_up(key)
    )
    is_suspect = is_a_record or callers.has_taken(owner, key)
    sources = re.findall(rf"\b{re.escape(key.lower())}[\"']?\s*[:=]\s*(\w+)", source.lower())
    for name, value, attributes in held:
        if _optimizes_with(attributes, key, before, source) and callers.keys_to_come(name, value):
            return f"the optimizer `{name}`"
        is_named_so = name.lower() in (key.lower(), *sources)
        if is_a_record and value is before and is_named_so and callers.keys_to_come(name, value):
            return f"the variable `{name}`"
        # Another config of the same class shares its defaults.
        if is_suspect and attributes.get(key) is before and type(value) is not type(owner):
            is_an_instance = not issubclass(type(value), type | ModuleType)
            if callers.keys_to_come(name, value) & ({key, None} if is_an_instance else {key}):
                return f"`{name}.{key}`"
    return None


def _optimizes_with(attributes: Mapping[str, Any], key: str, before: Any, source: str) -> bool:
    """Whether they are a PyTorch optimizer's, which has the value and is not given it again."""
    groups, own = attributes.get("param_groups"), "lr" if _RATE.search(key) else key
    # Whole numbers and booleans are shared, so they are the same object by chance.
    if type(before) is not float or type(groups) is not list:
        return False
    is_set_by_hand = re.search(rf"\[[\"']{re.escape(own)}[\"']\]\s*=(?!=)", source)
    # A scheduler keeps the first rate under another key.
    values = (g.get(f"initial_{own}", g.get(own)) for g in groups if type(g) is dict)
    return not is_set_by_hand and any(value is before for value in values)


def _attributes(thing: Any) -> Mapping[str, Any]:
    """An object's attributes, read without `vars`, which would wake a lazy proxy."""
    with contextlib.suppress(AttributeError, TypeError):
        attributes: Mapping[str, Any] = object.__getattribute__(thing, "__dict__")
        return attributes
    return {}
