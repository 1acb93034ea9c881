"""Tell the set-up that a trial does lazily, and its caches, from its state.

Restoring `downloaded = True` on a new machine would skip a download that it needs, and saving a
cache would put the data set into every checkpoint. Both show in when they are written: during
the first call that loads or evaluates a batch.
"""

import collections
import contextlib
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from undeterred.harness import _found_arrays as arrays
from undeterred.harness._found_pickling import fingerprint
from undeterred.harness._found_walk import is_users
from undeterred.harness._found_watchers import Attributes, Entries, Holder, Part

# A smaller cache is saved like any state, which is always right, and costs little.
CACHE_BYTES = 2**20


@dataclass
class _Binding:
    """An attribute that a first call set."""

    holder: Holder
    key: Any
    value: Any
    digest: bytes | None


class LazySetup:
    def __init__(self, holders: Sequence[Holder], paths: Mapping[int, str]) -> None:
        self._holders = holders
        self._paths = paths
        # By the path of the object whose attributes they are.
        self._bindings: dict[str, list[_Binding]] = collections.defaultdict(list)
        self._containers: dict[str, list[tuple[Holder, Holder]]] = collections.defaultdict(list)
        self._caching: set[str] = set()
        self._flags: list[tuple[Holder, Any, bool]] = []

    @contextlib.contextmanager
    def first_call(self, *, may_cache: bool) -> Iterator[None]:
        """Note what the first loading or evaluation of a batch writes."""
        with self._changes() as changes:
            yield
        for holder, found in changes:
            if isinstance(holder, Attributes):
                self._bindings[holder.path] += [
                    _Binding(holder, key, value, self._digest(value))
                    for key, value in found.items()
                    if key != "training"
                ]
            elif may_cache:
                owner = holder.path.rpartition(".")[0]
                self._containers[owner].append((holder, holder.renewed()))

    @contextlib.contextmanager
    def first_training_batch(self) -> Iterator[None]:
        """Note the flags that the first training batch raises."""
        with self._changes() as changes:
            yield
        self._flags = [
            (holder, key, value)
            for holder, found in changes
            if type(holder) is Entries or is_users(type(holder.target))
            for key, value in found.items()
            if type(value) is bool and isinstance(key, str) and key != "training"
        ]

    def raised_flags(self) -> list[tuple[str, Any]]:
        """The flags of the first training batch that still stand, each as its holder and key."""
        return [
            (holder.name, key)
            for holder, key, value in self._flags
            if holder.changes().get(key) is value
        ]

    def redone(self) -> dict[str, set[Any]]:
        """The keys, by watcher, that a new process sets again by itself. WHOLE means them all.

        An object's lazy attributes go together, since each may promise that the others are set.
        """
        redone: dict[str, set[Any]] = collections.defaultdict(set)
        for owner in {*self._bindings, *self._containers}:
            bindings = list(filter(self._stands, self._bindings.get(owner, ())))
            containers = self._containers.get(owner, ())
            if any(_is_large_cache(holder.target) for holder, _ in containers):
                self._caching.add(owner)
            is_caching = owner in self._caching
            if not (is_caching or any(type(b.value) is bool or not b.digest for b in bindings)):
                continue
            for binding in bindings:
                redone[binding.holder.name].add(binding.key)
            for holder, since in containers:
                if is_caching or not since.changes():
                    redone[holder.name].add(Part.WHOLE)
        return redone

    def _digest(self, value: Any) -> bytes | None:
        """None for what is too large to save or cannot be pickled."""
        return None if _size_of(value) > CACHE_BYTES else fingerprint(value, self._paths)

    def _stands(self, binding: _Binding) -> bool:
        if binding.holder.changes().get(binding.key, Part.ABSENT) is not binding.value:
            return False
        if _is_large_cache(binding.value):
            binding.digest = None
        return binding.digest is None or binding.digest == self._digest(binding.value)

    @contextlib.contextmanager
    def _changes(self) -> Iterator[list[tuple[Holder, dict[Any, Any]]]]:
        before = [(holder, holder.renewed()) for holder in self._holders]
        changes: list[tuple[Holder, dict[Any, Any]]] = []
        yield changes
        changes += [(holder, found) for holder, then in before if (found := then.changes())]


def _is_large_cache(container: Any) -> bool:
    """Numbers that are kept for each sample are counts or scores, however many they are."""
    if not isinstance(container, dict | list):
        return False
    values = dict.values(container) if isinstance(container, dict) else list.__iter__(container)
    filled = [value for value in values if value is not None]
    is_numbers = not filled or isinstance(filled[0], int | float)
    return not is_numbers and len(filled) * _size_of(filled[0]) > CACHE_BYTES


def _size_of(value: Any) -> int:
    """Roughly, in bytes. A container is judged by its first items."""
    if arrays.is_array(value):
        return arrays.size_of(value)
    if type(value) in (list, tuple, dict):
        first = list(itertools.islice(value.values() if type(value) is dict else value, 8))
        return len(value) * sum(_size_of(v) for v in first if v is not value) // max(len(first), 1)
    try:
        return len(pickle.dumps(value))
    except Exception:  # Pickling runs the object's own code, which may raise anything.
        return 0
