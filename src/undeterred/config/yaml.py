"""YAML text to a tree of nodes.

The tree is built from the parser's events, so a limit stops the reading as soon as it is passed.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from undeterred.config.problems import KeyPath
from undeterred.config.scalars import doubt_about, meaning_of
from undeterred.config.tree import MAX_BYTES, Node, Reading

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_STANDARD_TAG = "tag:yaml.org,2002:"
_TEXT_TAGS = {None, "!", "!!str", "!!timestamp"}
_KNOWN_TAGS = _TEXT_TAGS | {"!!null", "!!bool", "!!int", "!!float", "!!seq", "!!map"}


def from_file(source: str | os.PathLike[str], reading: Reading, may_be_empty: bool = False) -> Node:
    name = os.fspath(source)
    try:
        with Path(name).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        reading.abort(name, (), f"cannot be read: {error.strerror}")
    if len(content) > MAX_BYTES:
        reading.abort(name, (), f"is larger than {MAX_BYTES:,} bytes")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        reading.abort(f"{name}:{line}", (), "is not UTF-8 text; save it as UTF-8")
    tree = from_text(text, lambda line: f"{name}:{line}", (), reading)
    if tree.value is None and may_be_empty:
        return Node({}, name)
    if tree.value is None:
        reading.abort(name, (), "is empty")
    return replace(tree, origin=name)


def from_text(text: str, origin_of: Callable[[int], str], path: KeyPath, reading: Reading) -> Node:
    """Read the value that belongs at `path`. `origin_of` names a line of the text."""
    parsed = _parsed(text, origin_of, path, reading)
    return _TreeBuilder(parsed, origin_of, reading).document(path)


def _parsed(
    text: str, origin_of: Callable[[int], str], path: KeyPath, reading: Reading
) -> Iterator[Any]:
    line = 1
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            line = event.end_mark.line + 1
            yield event
        return
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        problem = _syntax_problem(error, text)
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"it holds the control character U+{error.character:04X}"
    except (AssertionError, OverflowError, ValueError):
        # The parser has no error of its own for these two.
        problem = "it holds an unknown %YAML version, or an escape that is not a character"
    reading.abort(origin_of(line), path, f"is not valid YAML: {problem}")


def _syntax_problem(error: MarkedYAMLError, text: str) -> str:
    mark, problem = error.problem_mark, str(error.problem)
    start_of_line = text[mark.index - mark.column : mark.index + 1]
    if "\t" in start_of_line:
        return "this line has a tab; use spaces"
    if text.startswith("```", mark.index):
        return "this line is a Markdown code fence; remove it"
    if f":{_NO_BREAK_SPACE}" in text:
        line = text.count("\n", 0, text.index(f":{_NO_BREAK_SPACE}")) + 1
        return f"line {line} has a no-break space after a colon; use a plain space"
    if problem.startswith("mapping values are not allowed"):
        return (
            "a colon is out of place; check this line's indentation and the colon on the line "
            "above, and put text that holds ': ' in quotes"
        )
    if problem.startswith("expected <block end>"):
        return "this line does not fit under the lines above; check its indentation and quotes"
    problem = problem.replace("'<stream end>'", "the end")
    if error.context_mark and error.context_mark.line != mark.line:
        return f"{problem}, in what starts on line {error.context_mark.line + 1}"
    return problem


class _TreeBuilder:
    def __init__(
        self, parsed: Iterator[Any], origin_of: Callable[[int], str], reading: Reading
    ) -> None:
        self._events = parsed
        self._origin_of = origin_of
        self._reading = reading
        self._anchors: dict[str, Node] = {}

    def document(self, path: KeyPath) -> Node:
        tree = Node(None, self._origin_of(1))
        for event in self._events:
            if not isinstance(event, events.NodeEvent):
                continue
            node = self._node(event, path)
            if tree.value is None:
                tree = node
            elif node.value is not None:
                self._reading.abort(node.origin, path, "holds a second YAML document; keep one")
        return tree

    def _origin(self, event: Any) -> str:
        return self._origin_of(event.start_mark.line + 1)

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _node(self, event: Any, path: KeyPath) -> Node:
        origin = self._origin(event)
        if isinstance(event, events.AliasEvent):
            return self._alias(str(event.anchor), origin, path)
        self._reading.admit(origin, path, getattr(event, "value", None))
        tag = event.tag and event.tag.replace(_STANDARD_TAG, "!!")
        if tag not in _KNOWN_TAGS:
            self._reading.report(origin, path, f"has the YAML tag {tag}; write a plain value")
        if isinstance(event, events.MappingStartEvent):
            node = Node(self._mapping(path), origin)
        elif isinstance(event, events.SequenceStartEvent):
            items = enumerate(self._until(events.SequenceEndEvent))
            node = Node([self._node(item, (*path, i)) for i, item in items], origin)
        else:
            node = self._scalar(event, tag, origin, path)
        if event.anchor:
            # An anchor exists only once its value is whole, so nothing can contain itself.
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, origin: str, path: KeyPath) -> Node:
        if anchor not in self._anchors:
            advice = "text that starts with * needs quotes"
            self._reading.abort(origin, path, f"uses *{anchor} with no &{anchor} above; {advice}")
        node = self._anchors[anchor]
        for inner_path, inner in node.walk(path):
            self._reading.admit(origin, inner_path, inner.value)
        return node

    def _scalar(self, event: Any, tag: str | None, origin: str, path: KeyPath) -> Node:
        if tag is None and not event.style:
            word = event.value
            return self._reading.scalar(meaning_of(word), origin, path, doubt_about(word))
        if tag in _TEXT_TAGS:
            return Node(_text(event), origin)
        value = meaning_of(event.value)
        if tag == "!!float" and isinstance(value, int):
            value = float(value)
        return self._reading.scalar(value, origin, path)

    def _mapping(self, path: KeyPath) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._until(events.MappingEndEvent):
            origin = self._origin(event)
            if not isinstance(event, events.ScalarEvent):
                self._reading.abort(
                    origin, path, "has a key that is not text; is a {{ template }} left unfilled?"
                )
            key = _text(event)
            if key == "<<" and not event.style:
                merged = self._merged(origin, path) | merged
                continue
            if key.startswith(_NO_BREAK_SPACE):
                self._reading.abort(origin, (), "is indented with no-break spaces; use plain ones")
            if key in own:
                self._reading.report(origin, (*path, key), f"is already set at {own[key].origin}")
            own[key] = replace(self._node(next(self._events), (*path, key)), origin=origin)
        return merged | own

    def _merged(self, origin: str, path: KeyPath) -> dict[str, Node]:
        node = self._node(next(self._events), (*path, "<<"))
        merged: dict[str, Node] = {}
        for source in node.value if isinstance(node.value, list) else [node]:
            if not isinstance(source.value, dict):
                self._reading.abort(origin, path, "merges (<<) something that is not a mapping")
            for key, child in source.value.items():
                merged.setdefault(key, child)
        return merged


def _text(event: Any) -> str:
    # JSON writers escape a character past U+FFFF as two surrogates, which the parser keeps apart.
    return str(event.value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
