"""Watchers: each notes one object as it was built, tells what has changed, and puts that back.

A change is a key and a value. What has changed once is reported from then on, even if it is back
at its first value, so that a later snapshot can always be applied on top of an earlier one.
"""

import collections
import copy
import enum
import numbers
import operator
import os
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from undeterred.harness import arrays
from undeterred.harness.found import generators
from undeterred.harness.found.pickling import ATOMS, LONG, fingerprint, refill

# The rows of a long table are compared up to these many, and beyond that an even sample of them.
_MOST_ROWS, _MOST_CELLS = 2**16, 2**20
_LONGEST_SETTING = 64


class Part(enum.Enum):
    """Keys and values that stand for something other than an entry. Checkpoints store these."""

    WHOLE = 1
    ORDER = 2
    ABSENT = 3
    GRADIENT = 4
    LEARNS = 5


class Watcher:
    """Notes one object as it was built, tells what has changed, and puts that back.

    `name` is the same in every process that builds the same objects.
    """

    suffix = ""

    def __init__(self, path: str, target: Any) -> None:
        self.path = path
        self.name = path + self.suffix
        self.target = target
        self.changed: dict[Any, None] = {}

    def changes(self) -> dict[Any, Any]:
        raise NotImplementedError

    def apply(self, changes: Mapping[Any, Any]) -> None:
        raise NotImplementedError

    def setting(self, key: Any) -> Any:
        """The first value under a key, if it is a plain one that a fork could have changed."""
        return None

    def label(self, key: Any) -> str:
        return self.path


class Holder(Watcher):
    """A watcher of what an object refers to, which is quick as it reads no array."""

    def renewed(self) -> "Holder":
        """A watcher of the same object, as that is now."""
        return type(self)(self.path, self.target)

    def children(self) -> Iterator[tuple[Any, Any]]:
        raise NotImplementedError

    def replace(self, old: Any, new: Any) -> None:
        raise NotImplementedError


class Entries(Holder):
    """A short mapping, entry by entry, so that what did not change is not restored."""

    def __init__(self, path: str, target: Any) -> None:
        super().__init__(path, target)
        self.first = dict(self._now().items())
        # The first values of entries that a start-up hook sets.
        self.settings: dict[Any, str | None] = {}

    def changes(self) -> dict[Any, Any]:
        if not self.changed and not self.first and not self._now():
            return {}
        now, first = dict(self._now().items()), self.first  # A thread may be changing it.
        if len(now) > LONG or Part.WHOLE in self.changed:
            self.changed[Part.WHOLE] = None
            return {Part.WHOLE: now}
        has_same_keys = _identical(now.keys(), first.keys())
        if not self.changed and has_same_keys and _identical(now.values(), first.values()):
            return {}
        for key, old in first.items():
            if key not in now or not _same(now[key], old):
                self.changed[key] = None
        if not has_same_keys and list(now) != list(first):
            self.changed[Part.ORDER] = None
        found = {key: now.get(key, Part.ABSENT) for key in first if key in self.changed}
        found |= {key: value for key, value in now.items() if key not in first}
        return found | ({Part.ORDER: list(now)} if Part.ORDER in self.changed else {})

    def apply(self, changes: Mapping[Any, Any]) -> None:
        now = dict(self._now().items()) | dict(changes)
        order = now.pop(Part.ORDER, list(now))
        entries = now.pop(Part.WHOLE, None)
        if entries is None:
            entries = {k: now[k] for k in order if now.get(k, Part.ABSENT) is not Part.ABSENT}
        fill(self.target, entries)

    def setting(self, key: Any) -> Any:
        return self.settings.get(key) or as_setting(self.first.get(key, Part.ABSENT))

    def label(self, key: Any) -> str:
        return self.path if isinstance(key, Part) else f"{self.path}[{key!r}]"

    def children(self) -> Iterator[tuple[Any, Any]]:
        return iter(self.first.items())

    def replace(self, old: Any, new: Any) -> None:
        self.apply({key: new for key, value in self._now().items() if value is old})

    def _now(self) -> Mapping[Any, Any]:
        entries: Mapping[Any, Any] = self.target
        return entries


class Attributes(Entries):
    """An object's attributes, in its `__dict__` or its slots, less those that are left out."""

    suffix = "."

    def __init__(self, path: str, target: Any, left_out: Collection[str] = ()) -> None:
        self._left_out = left_out
        self._slots = slots_of(type(target))
        self._as_built = None if self._slots else vars(target).copy()
        super().__init__(path, target)

    def renewed(self) -> "Holder":
        return Attributes(self.path, self.target, self._left_out)

    def changes(self) -> dict[Any, Any]:
        if not self.changed and (then := self._as_built) is not None:
            now = vars(self.target).copy()
            if _identical(now.values(), then.values()) and now.keys() == then.keys():
                return {}  # As for most of a model's layers, without sorting out its attributes.
        found = super().changes()
        found.pop(Part.ORDER, None)
        self.changed |= dict.fromkeys(found)
        gone = (name for name in self.changed if name not in found and name is not Part.ORDER)
        return found | dict.fromkeys(() if Part.WHOLE in found else gone, Part.ABSENT)

    def apply(self, changes: Mapping[Any, Any]) -> None:
        """Past `__setattr__`, which in a frozen class refuses and in a model registers."""
        for name, value in changes.get(Part.WHOLE, changes).items():
            if name in self._left_out:
                continue
            if name in self._slots and value is not Part.ABSENT:
                self._slots[name].__set__(self.target, value)
            elif name in self._slots and name in self._now():
                self._slots[name].__delete__(self.target)
            elif value is not Part.ABSENT:
                vars(self.target)[name] = value
            elif name not in self._slots:
                vars(self.target).pop(name, None)

    def label(self, key: Any) -> str:
        return self.path if isinstance(key, Part) else f"{self.path}.{key}"

    def _now(self) -> Mapping[Any, Any]:
        own = vars(self.target) if type(self.target).__dictoffset__ else {}
        if self._left_out:
            own = {name: value for name, value in own.copy().items() if name not in self._left_out}
        for name, slot in self._slots.items():
            try:
                own = own if name in self._left_out else {**own, name: slot.__get__(self.target)}
            except AttributeError:
                continue
        return own


def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member).__name__ == "member_descriptor"
    }


class Items(Holder):
    """A list, a set, a deque or a long mapping, as a whole.

    Comparing it with a shallow copy takes a few nanoseconds an item, since the same object
    equals itself unasked. So it goes for the cells of a table whose rows are not entered.
    """

    def __init__(self, path: str, target: Any) -> None:
        super().__init__(path, target)
        self._kind: Any = next(
            k for k in (dict, set, collections.deque, list) if isinstance(target, k)
        )
        self._first = self._copy()
        self._rows: list[Any] = []
        self._first_rows: list[Any] = []

    def watch_rows(self) -> None:
        items = list(self._first.values()) if self._kind is dict else self._first
        if self._kind is set or not items or (row := _as_row(next(iter(items)))) is None:
            return
        most = min(_MOST_ROWS, _MOST_CELLS // max(len(row), 1)) or 1
        sample = list(items)[:: -(-len(items) // most)]
        self._rows = [row for row in map(_as_row, sample) if row is not None]
        self._first_rows = list(map(copy.copy, self._rows))

    def changes(self) -> dict[Any, Any]:
        is_empty = not self._first and not self._kind.__len__(self.target)
        if not self.changed and (is_empty or self._is_as_built()):
            return {}
        self.changed[Part.WHOLE] = None
        now = self._copy()
        if self._kind is set:
            refill(self.target, now := list(self.target))
        return {Part.WHOLE: now}

    def apply(self, changes: Mapping[Any, Any]) -> None:
        items = changes[Part.WHOLE]
        if self._kind is dict:
            fill(self.target, items)
        elif self._kind is set:
            refill(self.target, items)
        else:
            self.target.clear()
            self._kind.extend(self.target, items)

    def setting(self, key: Any) -> Any:
        return as_setting(self._first)

    def children(self) -> Iterator[tuple[Any, Any]]:
        if self._kind is set:
            return iter(())
        return iter(self._first.items()) if self._kind is dict else enumerate(self._first)

    def replace(self, old: Any, new: Any) -> None:
        for key, item in self.children():
            if item is old and key < len(self.target) and self.target[key] is old:
                self.target[key] = new

    def _copy(self) -> Any:
        """Through the base class, as a dataset may be a list that reads its own way."""
        if self._kind is dict:
            is_ordered = isinstance(self.target, collections.OrderedDict)
            return dict(self.target.items()) if is_ordered else dict(dict.items(self.target))
        return self._kind(self._kind.__iter__(self.target))

    def _is_as_built(self) -> bool:
        if len(self._first) <= LONG and self._kind in (list, collections.deque):
            is_same = _identical(self._copy(), self._first)
        else:
            is_same = _equal(self._kind.__eq__, self.target, self._first)
        if is_same and isinstance(self.target, collections.OrderedDict):
            is_same = _identical(self.target.keys(), self._first.keys())
        return is_same and _equal(operator.eq, self._rows, self._first_rows)


def _as_row(item: Any) -> Any:
    if type(item) in (dict, list, set):
        return item
    is_record = type(item).__dictoffset__ and not arrays.is_array(item)
    return vars(item) if is_record and type(vars(item)) is dict else None


class Array(Watcher):
    """An array or a tensor. Of one that the framework saves, only `requires_grad` is watched."""

    def __init__(self, path: str, target: Any, *, is_saved: bool) -> None:
        super().__init__(path, target)
        self._is_tensor = arrays.is_tensor(target)
        is_read_only = not self._is_tensor and not target.flags.writeable
        self._is_saved = is_saved or is_read_only or arrays.is_mapped(target)
        self._learns = self._is_tensor and target.requires_grad
        self.size = 0 if self._is_saved else arrays.size_of(target)
        self._first = None if self._is_saved else arrays.checksum(target)
        self._setting = None if self._is_saved else as_setting(target)

    def changes(self) -> dict[Any, Any]:
        target, found = self.target, {}
        if self._is_tensor and (
            target.requires_grad != self._learns or Part.LEARNS in self.changed
        ):
            found[Part.LEARNS] = target.requires_grad
        if not self._is_saved:
            if Part.WHOLE in self.changed or arrays.checksum(target) != self._first:
                # Another object over the same memory, or it would be pickled as its own path.
                found[Part.WHOLE] = target.detach() if self._is_tensor else target.view()
            has_gradient = self._is_tensor and target.is_leaf and target.grad is not None
            if has_gradient or Part.GRADIENT in self.changed:
                found[Part.GRADIENT] = target.grad
        self.changed |= dict.fromkeys(found)
        return found

    def apply(self, changes: Mapping[Any, Any]) -> None:
        if Part.WHOLE in changes:
            self._overwrite(changes[Part.WHOLE])
        if Part.LEARNS in changes and self.target.is_leaf:
            self.target.requires_grad = changes[Part.LEARNS]
        if Part.GRADIENT in changes:
            self.target.grad = changes[Part.GRADIENT]

    def setting(self, key: Any) -> Any:
        return self._setting if key is Part.WHOLE else None

    def _overwrite(self, saved: Any) -> None:
        target = self.target
        if not self._is_tensor:
            if target.shape != saved.shape:
                target.resize(saved.shape, refcheck=False)
            target[...] = saved
            return
        if arrays.is_lazy(target):
            target.materialize(saved.shape, dtype=saved.dtype)
        if (target.shape, target.dtype) != (saved.shape, saved.dtype) or target.is_sparse:
            target.data = saved.to(target.device)
        elif not arrays.is_dense(target):
            target.detach().copy_(saved)
        elif 0 not in target.stride():  # Otherwise it is expanded, and follows its base.
            target.data.copy_(saved)


class Value(Watcher):
    """An object whose state is read and written in one piece."""

    suffix = "()"

    def __init__(self, path: str, target: Any, paths: Mapping[int, str]) -> None:
        super().__init__(path, target)
        self._paths = paths
        self._first: bytes | None = None

    def note(self) -> None:
        """Call this once every built object has its path."""
        self._first = fingerprint(self.read(), self._paths)

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, state: Any) -> None:
        raise NotImplementedError

    def changes(self) -> dict[Any, Any]:
        state = self.read()
        if not self.changed and self._first and fingerprint(state, self._paths) == self._first:
            return {}
        self.changed[Part.WHOLE] = None
        return {Part.WHOLE: state}

    def apply(self, changes: Mapping[Any, Any]) -> None:
        self.write(changes[Part.WHOLE])


class Generator(Value):
    """A random generator."""

    def read(self) -> Any:
        return generators.state_of(self.target)

    def write(self, state: Any) -> None:
        generators.set_state(self.target, state)


class Variable(Value):
    """A variable of Keras or TensorFlow."""

    def read(self) -> Any:
        return np.asarray(self.target.numpy())

    def write(self, state: Any) -> None:
        self.target.assign(state)


class SharedMemory(Value):
    """A `multiprocessing.Value` or `Array`, through which workers are often told the epoch."""

    def read(self) -> Any:
        return bytes(self._memory())

    def write(self, state: Any) -> None:
        self._memory()[:] = state

    def _memory(self) -> memoryview:
        target = self.target.get_obj() if hasattr(self.target, "get_obj") else self.target
        return np.frombuffer(target, np.uint8).data


class Declared(Value):
    """An object with `state_dict` and `load_state_dict`."""

    def note(self) -> None:
        super().note()
        state = self.read()
        entries = state.items() if isinstance(state, Mapping) else ()
        self._settings = {key: as_setting(value) for key, value in entries}

    def read(self) -> Any:
        try:
            state = self.target.state_dict()
        except Exception:  # It may not be ready before its first use. Its attributes are watched.
            return Part.ABSENT
        return copy.copy(state) if isinstance(state, Mapping) else state

    def write(self, state: Any) -> None:
        if state is not Part.ABSENT:
            self.target.load_state_dict(state)

    def setting(self, key: Any) -> Any:
        return self._settings

    def with_new_settings(self, state: Any, then: Mapping[Any, Any]) -> Any:
        changed = [key for key in self._settings if self._settings[key] != then.get(key)]
        if not (changed and isinstance(state, MutableMapping)):
            return state
        now = self.read()
        state.update({key: now[key] for key in changed if key in now and then.get(key)})
        return state


class Replaced(Value):
    """An object that cannot be restored in place, so its holders are given the saved one."""

    def __init__(self, path: str, target: Any, paths: Mapping[int, str]) -> None:
        super().__init__(path, target, paths)
        self.holders: list[Holder] = []

    def read(self) -> Any:
        return self.target

    def write(self, state: Any) -> None:
        for holder in self.holders:
            holder.replace(self.target, state)
        self.target = state


def as_setting(value: Any, depth: int = 3) -> str | None:
    """The text of a number, a name or a short collection of them. None for anything else."""
    if isinstance(value, numbers.Number | str | bytes | enum.Enum | os.PathLike | None):
        return None if value is Part.ABSENT else repr(value)
    if arrays.is_array(value):
        is_number = value.ndim == 0 and not arrays.is_lazy(value) and not arrays.is_mapped(value)
        return repr(value.item()) if is_number and not getattr(value, "is_meta", False) else None
    if depth and type(value) in (list, tuple) and len(value) <= _LONGEST_SETTING:
        parts = [as_setting(item, depth - 1) for item in value]
        return None if None in parts else repr(parts)
    return None


def fill(target: Any, entries: Mapping[Any, Any]) -> None:
    """Past the class's own methods, which in a `Counter` add and in a config may refuse."""
    kind = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
    kind.clear(target)
    for key, value in entries.items():
        kind.__setitem__(target, key, value)


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)


def _identical(one: Collection[Any], other: Collection[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def _equal(compare: Any, one: Any, other: Any) -> bool:
    try:
        return compare(one, other) is True
    except (ValueError, RuntimeError, TypeError):  # An array has taken another's place.
        return False
