"""`--config a.b=value` arguments, applied to a tree."""

from dataclasses import replace

from undeterred.config.secrets import may_hold_secret
from undeterred.config.tree import Node, Reading
from undeterred.config.wording import KeyPath, nearest, quoted
from undeterred.config.yaml import from_text
from undeterred.system.masking import MASK, Masker

_FLAG = "--config"
# A list of one has no comma to show that it is a list, so these keys wrap a lone item.
_ITEM_TYPES: dict[str, type] = {
    "labels": str,
    "bind_mounts": dict,
    "environment.environment_variables": str,
}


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
