"""One partial config laid beneath another.

Laying the same one beneath the result again changes nothing, since stored configs are reloaded.
"""

import posixpath
from collections.abc import Callable
from dataclasses import replace

from undeterred.config.tree import Node
from undeterred.config.wording import KeyPath

# A length has exactly one unit, and an image's variants belong together.
_TAKEN_WHOLE = {
    ("min_validation_period",),
    ("min_checkpoint_period",),
    ("searcher", "max_length"),
    ("environment", "image"),
}
# For sections that come in variants: the key that picks one, and the keys that suit them all.
_VARIANTS: dict[KeyPath, tuple[str, set[str]]] = {
    ("checkpoint_storage",): (
        "type",
        {"save_experiment_best", "save_trial_best", "save_trial_latest"},
    ),
    ("searcher",): ("name", {"metric", "smaller_is_better", "max_length"}),
}
_DEVICES = ("cpu", "cuda", "rocm")


def merged(own: Node, beneath: Node, path: KeyPath = ()) -> Node:
    """A value of the wrong shape is kept as it is, for the models to report."""
    if own.value is None:
        is_a_value = len(path) > 1 and path[0] in ("hyperparameters", "data")
        return own if is_a_value else beneath
    if path == ("bind_mounts",):
        return _added(own, beneath, _target)
    if path == ("environment", "environment_variables"):
        return _variables(own, beneath)
    if not isinstance(own.value, dict) or not isinstance(beneath.value, dict):
        return own
    is_range = path[:1] == ("hyperparameters",) and "type" in own.value | beneath.value
    if is_range or path in _TAKEN_WHOLE:
        return own
    inherited = beneath.value
    if path in _VARIANTS:
        tag, shared = _VARIANTS[path]
        if own.get(tag).value not in (None, beneath.get(tag).value):
            inherited = {key: node for key, node in inherited.items() if key in shared}
    children = dict(own.value)
    for key, node in inherited.items():
        children[key] = merged(children[key], node, (*path, key)) if key in children else node
    return replace(own, value=children)


def _added(own: Node, beneath: Node, identity: Callable[[Node], str]) -> Node:
    if own.value is None:
        return beneath
    if not isinstance(own.value, list) or not isinstance(beneath.value, list):
        return own
    taken = {identity(item) for item in own.value}
    inherited = [item for item in beneath.value if identity(item) not in taken]
    return replace(own, value=[*inherited, *own.value])


def _target(mount: Node) -> str:
    return posixpath.normpath(str(mount.get("container_path").value))


def _name(assignment: Node) -> str:
    return str(assignment.value).partition("=")[0]


def _variables(own: Node, beneath: Node) -> Node:
    kinds = {type(own.value), type(beneath.value)}
    if dict not in kinds or not kinds <= {dict, list}:
        return _added(own, beneath, _name)
    lists = _by_device(own)
    for device, inherited in _by_device(beneath).items():
        lists[device] = _added(lists[device], inherited, _name) if device in lists else inherited
    return replace(own, value=lists)


def _by_device(variables: Node) -> dict[str, Node]:
    if not isinstance(variables.value, dict):
        return dict.fromkeys(_DEVICES, variables)
    lists = dict(variables.value)
    if isinstance(variables.get("gpu").value, list):
        lists["cuda"] = _added(variables.get("cuda"), lists.pop("gpu"), _name)
    return lists
