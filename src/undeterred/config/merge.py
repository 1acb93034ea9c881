"""Combine a config with the defaults beneath it, and with `--config a.b=value` overrides.

Merging the same defaults again changes nothing, since stored configs are reloaded.
"""

import posixpath
from collections.abc import Callable
from dataclasses import replace

from undeterred.config.problems import KeyPath, nearest, quoted
from undeterred.config.secrets import may_hold_secret
from undeterred.config.tree import Node, Reading
from undeterred.config.yaml import from_text
from undeterred.system.masking import MASK, Masker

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
_FLAG = "--config"
# A list of one has no comma to show that it is a list, so these keys wrap a lone item.
_ITEM_TYPES: dict[str, type] = {
    "labels": str,
    "bind_mounts": dict,
    "environment.environment_variables": str,
}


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


def overridden(tree: Node, override: str, reading: Reading) -> Node:
    key, equals, text = override.partition("=")
    key = key.strip()
    path = tuple(key.split("."))
    is_hidden = may_hold_secret(path, text.strip())
    origin = f"{_FLAG} {key}={MASK}" if is_hidden else f"{_FLAG} {override}"
    if not equals or not all(path):
        reading.mistakes.append(f"{origin}: write key=value, such as searcher.max_trials=8")
        return tree
    node = _value(text.strip(), origin, path, reading)
    if type(node.value) is _ITEM_TYPES.get(key):
        node = Node([node], origin)
    return _with_node(tree, path, 0, node, reading)


def _value(text: str, origin: str, path: KeyPath, reading: Reading) -> Node:
    if "," not in text or text.startswith(("[", "{")):
        return from_text(text, lambda _: origin, path, reading)
    items = from_text(f"[{text}]", lambda _: origin, path, reading)
    all_commas_quoted = len(items.children()) == 1 and not text.endswith(",")
    return items.children()[0] if all_commas_quoted else items


def _with_node(tree: Node, path: tuple[str, ...], depth: int, node: Node, reading: Reading) -> Node:
    """Copy the nodes along `path` and no others, since an alias may share them."""
    if depth == len(path):
        return node
    children = {} if tree.value is None else tree.value
    if not isinstance(children, dict):
        value = Masker({}).value(tree.plain(), ".".join(path[:depth]))
        text = f"is {quoted(value)}, so it has no key {path[depth]}; replace it as a whole"
        reading.report(node.origin, path[:depth], text)
        return tree
    key = path[depth]
    child = _with_node(children.get(key, Node(None, node.origin)), path, depth + 1, node, reading)
    if depth and path[0] == "hyperparameters" and key not in children and "type" not in children:
        child = replace(child, doubt=_misspelling(key, children) or child.doubt)
    edits = () if tree.origin == node.origin else (*tree.edits, node.origin)
    return replace(tree, value={**children, key: child}, edits=edits)


def _misspelling(new_key: str, siblings: dict[str, Node]) -> str | None:
    written = [key for key, node in siblings.items() if not node.origin.startswith(_FLAG)]
    guess = nearest(new_key, written)
    return f"adds a hyperparameter; did you mean to change {guess}?" if guess else None
