"""Tell the set-up that a trial does lazily, and its caches, from its state.

Restoring `downloaded = True` on a new machine would skip a download that it needs, and saving a
cache would put the data set into every checkpoint. Both show in when they are written: during
the first call that loads, trains on or evaluates a batch.
"""

import collections
import contextlib
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from undeterred.harness import arrays
from undeterred.harness.found.hooks import Hooks
from undeterred.harness.found.pickling import fingerprint
from undeterred.harness.found.walk import is_users
from undeterred.harness.found.watchers import Attributes, Holder, Part

# A smaller cache is saved like any state, which is always right, and costs little.
CACHE_BYTES = 2**20
_FRAMEWORKS = ("torch.", "keras.", "tensorflow.")
_SAMPLED = 8

# An attribute or an entry, as its watcher's name and its key.
Flag = tuple[str, Any]


@dataclass
class _Binding:
    """An attribute that a first call set."""

    holder: Holder
    key: Any
    value: Any
    digest: bytes | None


class _Filled:
    """A container that a first call wrote to."""

    def __init__(self, holder: Holder) -> None:
        self.holder = holder
        self.since = holder.renewed()
        self._length = len(list(self.since.children()))
        filled = ((key, item) for key, item in self.since.children() if item is not None)
        self._first = list(itertools.islice(filled, _SAMPLED))

    def is_large_cache(self) -> bool:
        """A cache keeps each item in its place. A buffer of recent samples does not."""
        target = self.holder.target
        if isinstance(target, list):
            is_kept = len(target) == self._length and all(target[n] is v for n, v in self._first)
        else:
            is_kept = isinstance(target, dict) and all(target.get(k) is v for k, v in self._first)
        return is_kept and _is_large(target)


class LazySetup:
    """Finds the flags and caches that a trial's first calls set."""

    def __init__(
        self, holders: Sequence[Holder], hooks: Sequence[Hooks], paths: Mapping[int, str]
    ) -> None:
        self._holders = holders
        self._hooks = hooks
        self._paths = paths
        # By the path of the object whose attributes they are.
        self._bindings: dict[str, list[_Binding]] = collections.defaultdict(list)
        self._containers: dict[str, list[_Filled]] = collections.defaultdict(list)
        self._never_repeated: set[str] = set()
        # By the kind of call that raised them. One with no holder stands for a hook.
        self._flags: dict[str, list[tuple[Holder | None, Any, bool]]] = collections.defaultdict(
            list
        )
        # The keys, by watcher, that loading a batch writes.
        self.written_by_loading: dict[str, set[Any]] = collections.defaultdict(set)
        # What the first calls, and any start-up hooks, have set.
        self.first_values: dict[Flag, Any] = {}

    @contextlib.contextmanager
    def first_call(self, *, may_cache: bool, kind: str | None) -> Iterator[None]:
        """Note what the first loading or evaluation of a batch writes.

        With a `kind`, a resume repeats the call if it raised a flag, so flags are saved.
        """
        with self.first_repeatable_call(kind) if kind else self._changes() as changes:
            yield
        for holder, found in changes:
            owner = holder.path
            if isinstance(holder, Attributes):
                self._bindings[owner] += [
                    _Binding(holder, key, value, self._digest(value))
                    for key, value in found.items()
                    if key != "training"
                ]
            elif may_cache:
                owner = holder.path.rpartition(".")[0]
                self._containers[owner].append(_Filled(holder))
            if may_cache:
                keys = found if isinstance(holder, Attributes) else [Part.WHOLE]
                self.written_by_loading[holder.name].update(keys)
            if kind is None:
                self._never_repeated.add(owner)

    @contextlib.contextmanager
    def first_repeatable_call(self, kind: str) -> Iterator[list[tuple[Holder, dict[Any, Any]]]]:
        """Note the flags that a call raises, and any hook that it adds which cannot be saved."""
        before = [hooks.changes() for hooks in self._hooks]
        with self._changes() as changes:
            yield changes
        flags: list[tuple[Holder | None, Any, bool]] = [
            (holder, key, value)
            for holder, found in changes
            if not _is_a_frameworks(type(holder.target))
            for key, value in found.items()
            if type(value) is bool and isinstance(key, str) and key != "training"
        ]
        added = [h for h, then in zip(self._hooks, before, strict=True) if h.changes() != then]
        if added and (flags or not fingerprint([h.changes() for h in added], self._paths)):
            flags.append((None, None, True))
            for hooks in added:
                hooks.settle()
        if flags:
            self._flags[kind] += flags
            self.first_values |= {(h.name, k): v for h, found in changes for k, v in found.items()}

    def raised_flags(self, kind: str) -> list[Flag]:
        """The flags that a kind of first call raised, and that still stand."""
        return [
            (holder.name if holder else "", key)
            for holder, key, value in self._flags.get(kind, ())
            if holder is None or holder.changes().get(key) is value
        ]

    def redone(self) -> dict[str, set[Any]]:
        """The keys, by watcher, that a new process sets again by itself. WHOLE means them all.

        An object's lazy attributes go together, since each may promise that the others are set.
        """
        redone: dict[str, set[Any]] = collections.defaultdict(set)
        for owner in {*self._bindings, *self._containers}:
            bindings = list(filter(self._stands, self._bindings.get(owner, ())))
            containers = self._containers.get(owner, ())
            is_caching = any(filled.is_large_cache() for filled in containers)
            has_flag = owner in self._never_repeated and any(
                type(b.value) is bool for b in bindings
            )
            if not (is_caching or has_flag or any(not binding.digest for binding in bindings)):
                continue
            for binding in bindings:
                if owner in self._never_repeated or type(binding.value) is not bool:
                    redone[binding.holder.name].add(binding.key)
            for filled in containers:
                if is_caching or not filled.since.changes():
                    redone[filled.holder.name].add(Part.WHOLE)
        return redone

    def _digest(self, value: Any) -> bytes | None:
        """Digest a value, or return None if it is too large to save or cannot be pickled."""
        return None if _size_of(value) > CACHE_BYTES else fingerprint(value, self._paths)

    def _stands(self, binding: _Binding) -> bool:
        if binding.holder.changes().get(binding.key, Part.ABSENT) is not binding.value:
            return False
        if isinstance(binding.value, dict) and _is_large(binding.value):
            binding.digest = None
        return binding.digest is None or binding.digest == self._digest(binding.value)

    @contextlib.contextmanager
    def _changes(self) -> Iterator[list[tuple[Holder, dict[Any, Any]]]]:
        before = [(holder, holder.renewed()) for holder in self._holders]
        changes: list[tuple[Holder, dict[Any, Any]]] = []
        yield changes
        changes += [(holder, found) for holder, then in before if (found := then.changes())]


def _is_a_frameworks(kind: type) -> bool:
    is_ours = str(kind.__module__).startswith(("undeterred.", *_FRAMEWORKS))
    return is_ours and not is_users(kind)


def _is_large(container: Any) -> bool:
    """Numbers that are kept for each sample are counts or scores, however many they are."""
    values = dict.values(container) if isinstance(container, dict) else list.__iter__(container)
    filled = [value for value in list(values) if value is not None]
    is_numbers = not filled or isinstance(filled[0], int | float)
    return not is_numbers and len(filled) * _size_of(filled[0]) > CACHE_BYTES


def _size_of(value: Any, depth: int = 4) -> int:
    """Roughly, in bytes. A container is judged by its first items."""
    if arrays.is_array(value):
        return arrays.size_of(value)
    if type(value) in (list, tuple, dict):
        first = list(itertools.islice(value.values() if type(value) is dict else value, _SAMPLED))
        sizes = [_size_of(item, depth - 1) for item in first] if depth else []
        return len(value) * sum(sizes) // max(len(sizes), 1)
    try:
        return len(pickle.dumps(value))
    except Exception:  # Pickling runs the object's own code, which may raise anything.
        return 0
