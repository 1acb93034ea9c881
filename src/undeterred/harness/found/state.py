"""Find the state that a trial keeps in its own objects, so that it need not declare any.

A new process builds the same objects again, so only the difference from that is saved.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from undeterred.harness.found import loaders, pickling, watchers
from undeterred.harness.found.hooks import Hooks
from undeterred.harness.found.restoring import Restored, Saved
from undeterred.harness.found.setup import Flag, LazySetup
from undeterred.harness.found.walk import Bookkeeping, Views, Walk, is_users, plain
from undeterred.harness.found.watchers import Part, Watcher

__all__ = ["TRAINING", "Restored", "Snapshot", "StateFinder"]

logger = logging.getLogger("undeterred.harness")

# Between checkpoints, a larger array is not read until a checkpoint has found it changed.
_LARGE_BYTES = 256 * 2**20
TRAINING = "training"

_Changes = dict[Watcher, dict[Any, Any]]


class Snapshot(TypedDict):
    """What has changed. It pickles, and `arrays` holds its tensors and NumPy arrays."""

    pickle: bytes
    arrays: list[Any]
    # What changed and could not be saved.
    lost: list[str]


class StateFinder:
    """Notes what some objects hold once they are built, and later saves and restores the changes.

    `roots` are named as a user would name them in a message. `data` are further roots, whose
    state can also be marked by itself. The framework saves the `known` objects, so they are not
    entered, and of known tensors only `requires_grad` is kept. The `declared` are entered, but
    their `state_dict` is the framework's to call. No instance of an `opaque` class is entered,
    and no attribute that is `excluded`, or that `bookkeeping(holder)` names as a framework's own.
    What the data holds of the `models` is no part of it, and is found from the roots alone.
    `views` gives an instance of a class a stand-in with `state_dict` and `load_state_dict`.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        data: Mapping[str, Any] | None = None,
        models: Iterable[Any] = (),
        known: Iterable[Any] = (),
        declared: Iterable[Any] = (),
        opaque: tuple[type, ...] = (),
        excluded: Collection[str] = (),
        views: Views | None = None,
        bookkeeping: Bookkeeping | None = None,
        is_quiet: bool = False,
    ) -> None:
        walk = Walk(known, declared, opaque, excluded, views=views, bookkeeping=bookkeeping)
        self._by_root: dict[str, list[Watcher]] = {}

        def enter(name: str, root: Any, stop_at: Collection[int] = ()) -> bool:
            start, has_stopped = len(walk.watchers), walk.enter(name, root, stop_at)
            self._by_root[name] = walk.watchers[start:]
            return has_stopped

        of_models = set(map(id, models))
        # The names of the data's roots from which a model can be reached.
        self.leading_to_models = [
            n for n, root in (data or {}).items() if enter(n, root, of_models)
        ]
        self._of_data = list(walk.watchers)
        self.data_objects = list(walk.objects.values())
        for name, root in roots.items():
            enter(name, root)
        self._objects, self._paths = walk.objects, walk.paths
        self._watchers = {watcher.name: watcher for watcher in walk.watchers}
        for watcher in walk.watchers:
            if isinstance(watcher, watchers.Value):
                watcher.note()
        holders = [watcher for watcher in walk.watchers if isinstance(watcher, watchers.Holder)]
        self._hooks = [watcher for watcher in walk.watchers if isinstance(watcher, Hooks)]
        self._setup = LazySetup(holders, self._hooks, self._paths)
        self._loadable: set[type] = set()
        self._is_quiet = is_quiet
        self._told: set[str] = set()

    def capture(self, *, copy: bool = True, replayed: Collection[str] = ()) -> Snapshot:
        """Snapshot all changes. Without `copy`, its arrays are the live ones, to be copied soon.

        A resume replays the roots that are `replayed`, so nothing under them is lost.
        """
        snapshot = self._snapshot(lambda: self._changes(self._watchers.values()), copy)
        for label in snapshot["lost"]:
            if label.startswith(tuple(f"{root}." for root in replayed)):
                continue
            self._tell_once(
                f"{label} has changed and cannot be saved, so a resume starts with it as it was "
                "built. If training depends on it, give its holder state_dict and "
                "load_state_dict methods. If not, pass its name to "
                "context.exclude_from_checkpoint."
            )
        return snapshot

    def restore(self, snapshot: Snapshot, *, is_fork: bool = False) -> "Restored":
        """Put a snapshot's changes into the objects as built, or as an earlier snapshot left them.

        With `is_fork`, a value whose first setting is now another keeps the new one.
        """
        restored = self.read(snapshot, is_fork=is_fork)
        restored.apply()
        return restored

    def read(self, snapshot: Snapshot, *, is_fork: bool = False) -> "Restored":
        """The changes that `restore` would make, for a caller that makes them in stages."""
        return Restored(self._read(snapshot, is_fork), self._by_root, self._paths)

    def note_changes(self) -> None:
        """Keep what has changed so far in every snapshot, even if it goes back to how it was built.

        Call this after a start-up hook, which a resume runs again, and whose work it must undo.
        """
        for hooks in self._hooks:
            hooks.settle()
        restored = {watcher: {*watcher.changed} for watcher in self._watchers.values()}
        for watcher, changes in self._changes(filter(_is_quick, restored)).items():
            if isinstance(watcher, watchers.Entries):
                for key in changes.keys() - restored[watcher]:
                    watcher.settings[key] = watchers.as_setting(changes[key])
                    self._setup.first_values[watcher.name, key] = changes[key]

    def mark(self) -> Snapshot:
        """Snapshot the data's changes, quickly. A generator counts even if it is unused, as it
        may have been seeded by the system and be used in a worker."""
        generators = [w for w in self._of_data if isinstance(w, watchers.Generator)]

        def changes() -> _Changes:
            found = self._changes(filter(_is_quick, self._of_data))
            return found | {watcher: {Part.WHOLE: watcher.read()} for watcher in generators}

        return self._snapshot(changes, copy=True)

    def rewind(self, mark: Snapshot, latest: Snapshot, *, is_fork: bool = False) -> None:
        """Put the data as it was at a mark. A large array that the mark passed over is taken
        from the snapshot that first found it changed."""
        large = [watcher for watcher in self._of_data if _is_large(watcher)]
        changes = self._read(latest, is_fork) if large else {}
        unmarked = {watcher: changes[watcher] for watcher in large if watcher in changes}
        Restored(unmarked | self._read(mark, is_fork), {}, self._paths).apply()

    def data_signature(self, *roots: str, with_draws: bool = False) -> list[Any]:
        """A value that differs once the data, or what is under these of its roots, has changed.

        What loading does by itself, as in drawing numbers or caching, counts only `with_draws`.
        """
        loaded = self._setup.written_by_loading
        among = [w for root in roots for w in self._by_root[root]] if roots else self._of_data
        quick = (
            w for w in among if _is_quick(w) and (with_draws or type(w) is not watchers.Generator)
        )
        return [
            (watcher.name, pickling.fingerprint(_comparable(watcher, changes), self._paths))
            for watcher, changes in self._changes(quick, {} if with_draws else loaded).items()
        ]

    @contextlib.contextmanager
    def first_call(self, *, may_cache: bool, kind: str | None = None) -> Iterator[None]:
        """Hold this around the first loading or evaluation of a batch: see `LazySetup`.

        Give a `kind` if a resume repeats the call whenever `raised_flags(kind)` lists any.
        """
        with self._setup.first_call(may_cache=may_cache, kind=kind):
            yield
        self._prepare_to_undo(kind)

    @contextlib.contextmanager
    def first_training_batch(self) -> Iterator[None]:
        with self._setup.first_repeatable_call(TRAINING):
            yield
        self._prepare_to_undo(TRAINING)

    def raised_flags(self, kind: str = TRAINING) -> list[Flag]:
        """The flags that a kind of first call raised, which may stand for any set-up."""
        return self._setup.raised_flags(kind)

    def lower(self, flags: Iterable[Flag]) -> None:
        """Put these flags back as they were built."""
        for name, key in flags:
            if isinstance(holder := self._watchers.get(name), watchers.Entries):
                holder.apply({key: holder.first.get(key, Part.ABSENT)})

    def _prepare_to_undo(self, kind: str | None) -> None:
        """All that a first call changes must be in every snapshot, to undo a repeat of it."""
        if kind and self._setup.raised_flags(kind):
            self._changes(self._watchers.values())

    def _changes(
        self, among: Iterable[Watcher], ignored: Mapping[str, set[Any]] | None = None
    ) -> _Changes:
        left_out = self._setup.redone()
        for name, more in (ignored or {}).items():
            left_out[name] |= more
        changes = {}
        for watcher in among:
            if not (keys := left_out.get(watcher.name)):
                found = watcher.changes()
            elif Part.WHOLE not in keys:
                found = {k: v for k, v in watcher.changes().items() if k not in keys}
            else:
                continue
            if found:
                changes[watcher] = found
        return changes

    def _snapshot(self, changes: Callable[[], _Changes], copy: bool) -> Snapshot:
        entries, lost = self._entries(changes()), []
        try:
            data, arrays, classes = self._pickled(entries, copy)
        except Exception:  # Pickling runs the objects' own code, which may raise anything.
            data, arrays, classes = b"", [], set()
        # Pickling a loader's iterator draws from its generator, whose state was read before.
        if not data or any(kind.__name__ == loaders.CLASS_NAME for kind in classes):
            unfit = {entry[:2] for entry in entries if not (data or self._can_be_saved(entry))}
            lost = [plain(self._watchers[name].label(key)) for name, key in unfit]
            entries = [entry for entry in self._entries(changes()) if entry[:2] not in unfit]
            data, arrays, _ = self._pickled(entries, copy)
        return {"pickle": data, "arrays": arrays, "lost": sorted(set(lost))}

    def _entries(self, changes: _Changes) -> list[tuple[Any, ...]]:
        first_values, absent = self._setup.first_values, object()
        return [
            (
                *(watcher.name, key, value, watcher.setting(key), _names_a_file(value)),
                first_values.get((watcher.name, key), absent) is value,
            )
            for watcher, found in changes.items()
            for key, value in found.items()
        ]

    def _pickled(self, entries: list[Any], copy: bool) -> tuple[bytes, list[Any], set[type]]:
        """The first objects of each class are loaded again, as some pickle and do not unpickle."""
        portable = [
            (name, self._portable(key), [*map(self._portable, value)], *rest)
            if key is Part.ORDER
            else (name, self._portable(key), value, *rest)
            for name, key, value, *rest in entries
        ]
        data, arrays, classes = pickling.dumps(portable, self._paths, copy=copy)
        if any(is_users(kind) for kind in classes - self._loadable):
            pickling.loads(data, arrays, self._objects, as_a_test=True)
        self._loadable |= classes
        return data, arrays, classes

    def _portable(self, key: Any) -> Any:
        is_an_id = type(key) is int and key in self._paths
        return pickling.IdOf(self._objects[self._paths[key]]) if is_an_id else key

    def _can_be_saved(self, entry: Any) -> bool:
        try:
            self._pickled([entry], copy=False)
        except Exception:
            return False
        return True

    def _read(self, snapshot: Snapshot, is_fork: bool) -> dict[Watcher, dict[Any, Saved]]:
        changes: dict[Watcher, dict[Any, Saved]] = {}
        entries = pickling.loads(snapshot["pickle"], snapshot["arrays"], self._objects)
        for name, key, value, setting, named_a_file, is_made_again in entries:
            if (watcher := self._watchers.get(name)) is None:
                self._tell_once(
                    f"The checkpoint holds state for {plain(name).rstrip('.()')}, which the "
                    "trial no longer has."
                )
            # Otherwise it was on another machine, and the trial will make it again.
            elif _names_a_file(value) or not named_a_file:
                saved = Saved(value, setting if is_fork else None, is_made_again)
                changes.setdefault(watcher, {})[key] = saved
        return changes

    def _tell_once(self, message: str) -> None:
        if not self._is_quiet and message not in self._told:
            self._told.add(message)
            logger.warning("%s", message)


def _is_large(watcher: Watcher) -> bool:
    return isinstance(watcher, watchers.Array) and watcher.size > _LARGE_BYTES


def _is_quick(watcher: Watcher) -> bool:
    return not _is_large(watcher) or bool(watcher.changed)


def _comparable(watcher: Watcher, changes: dict[Any, Any]) -> Any:
    return set(watcher.target) if isinstance(watcher.target, set) else changes


def _names_a_file(value: Any) -> bool:
    is_path = isinstance(value, str | Path) and os.sep in str(value)
    return is_path and os.path.exists(value)  # noqa: PTH110 (Path's raises for a long text)
