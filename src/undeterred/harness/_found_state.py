"""Find the state that a trial keeps in its own objects, so that it need not declare any.

A new process builds the same objects again, so only the difference from that is saved.
"""

import contextlib
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from undeterred.harness import _found_pickling as pickling
from undeterred.harness import _found_watchers as watchers
from undeterred.harness._found_setup import LazySetup
from undeterred.harness._found_walk import Bookkeeping, Views, Walk, plain
from undeterred.harness._found_watchers import Part, Watcher

logger = logging.getLogger("undeterred.harness")

# Between checkpoints, a larger array is not read until a checkpoint has found it changed.
_LARGE_BYTES = 8 * 2**20
# Objects are swapped before their holders change, and what loads itself has the last word.
_TURNS: dict[type, int] = {watchers.Replaced: 0, watchers.Declared: 2}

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
        self._setup = LazySetup(holders, self._paths)
        self._is_quiet = is_quiet
        self._told: set[str] = set()

    def capture(self, *, copy: bool = True, replayed: Collection[str] = ()) -> Snapshot:
        """Snapshot all changes. Without `copy`, its arrays are the live ones, to be copied soon.

        A resume replays the roots that are `replayed`, so nothing under them is lost.
        """
        snapshot = self._snapshot(self._changes(self._watchers.values()), copy)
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
        return Restored(self._read(snapshot, is_fork), self._by_root)

    def note_changes(self) -> None:
        """Keep what has changed so far in every snapshot, even if it goes back to how it was built.

        Call this after a start-up hook, which a resume runs again, and whose work it must undo.
        """
        self._changes(filter(_is_quick, self._watchers.values()))

    def mark(self) -> Snapshot:
        """Snapshot the data's changes, quickly. A generator counts even if it is unused, as it
        may have been seeded by the system and be used in a worker."""
        changes = self._changes(filter(_is_quick, self._of_data))
        for watcher in self._of_data:
            if isinstance(watcher, watchers.Generator):
                changes[watcher] = {Part.WHOLE: watcher.read()}
        return self._snapshot(changes, copy=True)

    def rewind(self, mark: Snapshot, latest: Snapshot, *, is_fork: bool = False) -> None:
        """Put the data as it was at a mark. A large array that the mark passed over is taken
        from the snapshot that first found it changed."""
        large = [watcher for watcher in self._of_data if _is_large(watcher)]
        changes = self._read(latest, is_fork) if large else {}
        unmarked = {watcher: changes[watcher] for watcher in large if watcher in changes}
        Restored(unmarked | self._read(mark, is_fork), {}).apply()

    def data_signature(self, *roots: str, with_draws: bool = False) -> list[Any]:
        """A value that differs once the data, or what is under these of its roots, has changed.

        A generator's drawing numbers counts only `with_draws`.
        """
        among = [w for root in roots for w in self._by_root[root]] if roots else self._of_data
        quick = (
            w for w in among if _is_quick(w) and (with_draws or type(w) is not watchers.Generator)
        )
        return [
            (watcher.name, pickling.fingerprint(_comparable(watcher, changes), self._paths))
            for watcher, changes in self._changes(quick).items()
        ]

    def first_call(self, *, may_cache: bool) -> contextlib.AbstractContextManager[None]:
        """Hold this around the first loading or evaluation of a batch: see `LazySetup`."""
        return self._setup.first_call(may_cache=may_cache)

    @contextlib.contextmanager
    def first_training_batch(self) -> Iterator[None]:
        with self._setup.first_training_batch():
            yield
        if self._setup.raised_flags():
            # All that this batch changes must be in every snapshot, to undo a repeat of it.
            self._changes(self._watchers.values())

    def raised_flags(self) -> list[tuple[str, Any]]:
        """The flags that the first training batch raised, which may stand for any set-up."""
        return self._setup.raised_flags()

    def lower(self, flags: Iterable[tuple[str, Any]]) -> None:
        """Put these flags back as they were built."""
        for name, key in flags:
            if isinstance(holder := self._watchers.get(name), watchers.Entries):
                holder.apply({key: holder.first.get(key, Part.ABSENT)})

    def _changes(self, among: Iterable[Watcher]) -> _Changes:
        redone = self._setup.redone()
        changes = {}
        for watcher in among:
            if not (left_out := redone.get(watcher.name)):
                found = watcher.changes()
            elif Part.WHOLE not in left_out:
                found = {k: v for k, v in watcher.changes().items() if k not in left_out}
            else:
                continue
            if found:
                changes[watcher] = found
        return changes

    def _snapshot(self, changes: _Changes, copy: bool) -> Snapshot:
        entries = [
            (watcher.name, key, value, watcher.setting(key), _names_a_file(value))
            for watcher, found in changes.items()
            for key, value in found.items()
        ]
        lost = []
        try:
            data, arrays = pickling.dumps(entries, self._paths, copy=copy)
        except Exception:  # Pickling runs the objects' own code, which may raise anything.
            fits = [self._can_be_saved(entry) for entry in entries]
            unfit = (entry for entry, fit in zip(entries, fits, strict=True) if not fit)
            lost = [plain(self._watchers[name].label(key)) for name, key, *_ in unfit]
            entries = [entry for entry, fit in zip(entries, fits, strict=True) if fit]
            data, arrays = pickling.dumps(entries, self._paths, copy=copy)
        return {"pickle": data, "arrays": arrays, "lost": list(dict.fromkeys(lost))}

    def _can_be_saved(self, entry: Any) -> bool:
        try:
            pickling.dumps(entry, self._paths, copy=False)
        except Exception:
            return False
        return True

    def _read(self, snapshot: Snapshot, is_fork: bool) -> _Changes:
        changes: _Changes = {}
        entries = pickling.loads(snapshot["pickle"], snapshot["arrays"], self._objects)
        for name, key, value, setting, named_a_file in entries:
            if (watcher := self._watchers.get(name)) is None:
                self._tell_once(
                    f"The checkpoint holds state for {plain(name).rstrip('.()')}, which the "
                    "trial no longer has."
                )
                continue
            if named_a_file and not _names_a_file(value):
                continue  # It was on another machine, and the trial will make it again.
            if is_fork and isinstance(watcher, watchers.Declared):
                value = watcher.with_new_settings(value, setting)
            elif is_fork and setting is not None and watcher.setting(key) not in (setting, None):
                continue
            changes.setdefault(watcher, {})[key] = value
        return changes

    def _tell_once(self, message: str) -> None:
        if not self._is_quiet and message not in self._told:
            self._told.add(message)
            logger.warning("%s", message)


class Restored:
    """A snapshot's changes, which can be applied again after a hook has reset something."""

    def __init__(self, changes: _Changes, by_root: Mapping[str, list[Watcher]]) -> None:
        self._changes = changes
        self._by_root = by_root

    def apply(self, *roots: str) -> None:
        """Apply them all, or those under these roots."""
        chosen = {watcher for root in roots for watcher in self._by_root[root]}
        for watcher in sorted(self._changes, key=lambda watcher: _TURNS.get(type(watcher), 1)):
            if watcher in chosen or not roots:
                changes = self._changes[watcher]
                if due := {k: v for k, v in changes.items() if not _has_caught_up(watcher, k, v)}:
                    watcher.apply(due)
                watcher.changed |= dict.fromkeys(changes)


def _has_caught_up(watcher: Watcher, key: Any, saved: Any) -> bool:
    """Whether a replay has brought an iterator to its saved place. It is then kept, since a
    running generator may be reading from it."""
    if not isinstance(saved, Iterator):
        return False
    return pickling.fingerprint(watcher.changes().get(key), {}) == pickling.fingerprint(saved, {})


def _is_large(watcher: Watcher) -> bool:
    return isinstance(watcher, watchers.Array) and watcher.size > _LARGE_BYTES


def _is_quick(watcher: Watcher) -> bool:
    return not _is_large(watcher) or bool(watcher.changed)


def _comparable(watcher: Watcher, changes: dict[Any, Any]) -> Any:
    return set(watcher.target) if isinstance(watcher.target, set) else changes


def _names_a_file(value: Any) -> bool:
    is_path = isinstance(value, str | Path) and os.sep in str(value)
    return is_path and os.path.exists(value)  # noqa: PTH110 (Path's raises for a long text)
