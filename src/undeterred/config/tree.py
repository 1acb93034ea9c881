"""A config as it was written: plain values that remember where they came from."""

import datetime
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from undeterred.config.problems import KeyPath, dotted
from undeterred.config.scalars import Scalar
from undeterred.errors import InvalidConfigurationException

MAX_BYTES = 1024 * 1024
MAX_VALUES = 20_000
MAX_DEPTH = 32


@dataclass(frozen=True)
class Node:
    value: "Scalar | list[Node] | dict[str, Node]"
    origin: str
    """A file and line, or a `--config` argument."""
    doubt: str | None = None
    """Why this may not be what its writer meant, to be said if no type settles the matter."""
    edits: tuple[str, ...] = ()
    """The origins of the overrides that changed something inside this node."""

    def children(self) -> "dict[str | int, Node]":
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return dict(self.value.items()) if isinstance(self.value, dict) else {}

    def get(self, key: str) -> "Node":
        """The child of that name, or else an empty value."""
        return self.children().get(key) or Node(None, self.origin)

    def walk(self, path: KeyPath = ()) -> "Iterator[tuple[KeyPath, Node]]":
        yield path, self
        for step, child in self.children().items():
            yield from child.walk((*path, step))

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def locate(self, path: KeyPath) -> str:
        """Say where a key was written or, if it is absent, the nearest key around it."""
        node = self
        for step in path:
            child = node.children().get(step)
            if child is None:
                return node.origin
            node = child
        return " with ".join((node.origin, *node.edits))


@dataclass
class Reading:
    """The state of reading one config: the mistakes found, and its size so far."""

    subject: str = "config"
    mistakes: list[str] = field(default_factory=list)
    _values: int = 0
    _characters: int = 0

    def report(self, origin: str, path: KeyPath, text: str) -> None:
        self.mistakes.append(f"{origin}: {dotted(path) or f'the {self.subject}'} {text}")

    def abort(self, origin: str, path: KeyPath, text: str) -> NoReturn:
        """Report a mistake that leaves nothing more to check."""
        self.report(origin, path, text)
        raise self.refusal()

    def refusal(self) -> InvalidConfigurationException:
        if len(self.mistakes) == 1:
            return InvalidConfigurationException(self.mistakes[0])
        heading = f"The {self.subject} has {len(self.mistakes)} mistakes:"
        return InvalidConfigurationException("\n  ".join([heading, *self.mistakes]))

    def admit(self, origin: str, path: KeyPath, value: object = None) -> None:
        """Count one more value, and stop at a limit before any time is spent on the rest."""
        self._values += 1
        self._characters += sum(len(text) for text in (*path[-1:], value) if isinstance(text, str))
        if len(path) > MAX_DEPTH:
            self.abort(origin, path[:1], f"is nested more than {MAX_DEPTH} levels deep")
        if self._values > MAX_VALUES:
            self.abort(origin, (), f"holds more than {MAX_VALUES:,} values, aliases expanded")
        if self._characters > MAX_BYTES:
            self.abort(origin, (), f"holds more than {MAX_BYTES:,} characters, aliases expanded")

    def scalar(self, value: Scalar, origin: str, path: KeyPath, doubt: str | None = None) -> Node:
        if isinstance(value, float) and not math.isfinite(value):
            # Configs are stored and served as JSON, which has no infinity or NaN.
            self.report(origin, path, f"reads as {value}; write a finite number, or text in quotes")
        return Node(value, origin, doubt)


def from_python(value: Any, origin: str, path: KeyPath, reading: Reading) -> Node:
    if hasattr(value, "tolist"):  # NumPy scalars and arrays, without importing NumPy.
        value = value.tolist()
    reading.admit(origin, path, value)
    if isinstance(value, Mapping):
        children = {
            str(key): from_python(child, origin, (*path, str(key)), reading)
            for key, child in value.items()
        }
        return Node(children, origin)
    if isinstance(value, list | tuple):
        items = [from_python(item, origin, (*path, i), reading) for i, item in enumerate(value)]
        return Node(items, origin)
    if value is None or isinstance(value, bool):
        return Node(value, origin)
    if isinstance(value, int):
        return Node(int(value), origin)
    if isinstance(value, float):
        return reading.scalar(float(value), origin, path)
    if isinstance(value, str):
        return Node(str.__str__(value), origin)  # `str()` would give an enum member's name.
    if isinstance(value, os.PathLike | datetime.date):
        return Node(str(value), origin)
    kinds = "text, a number, a boolean, None, a list or a mapping"
    reading.report(origin, path, f"must be {kinds}, not a {type(value).__name__}")
    return Node(None, origin)
