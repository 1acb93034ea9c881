"""Put a snapshot's changes into the objects that a new process has built."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from undeterred.harness import arrays
from undeterred.harness.found import watchers
from undeterred.harness.found.pickling import fingerprint
from undeterred.harness.found.watchers import Watcher

# Objects are swapped before their holders change, and what loads itself has the last word.
_TURNS: dict[type, int] = {watchers.Replaced: 0, watchers.Declared: 2}


class Saved(NamedTuple):
    """One value from a snapshot."""

    value: Any
    # Its first value, for a fork to compare with its own. None if this is no fork.
    setting: Any
    # Whether it is the very object that a start-up hook or a first batch made.
    is_made_again: bool


class Restored:
    """A snapshot's changes, which can be applied in stages, or again after a hook has run."""

    def __init__(
        self,
        changes: Mapping[Watcher, Mapping[Any, Saved]],
        by_root: Mapping[str, list[Watcher]],
        paths: Mapping[int, str],
    ) -> None:
        self._changes = changes
        self._by_root = by_root
        self._paths = paths

    def expect(self) -> None:
        """Have every snapshot from now on cover what this one does."""
        for watcher, changes in self._changes.items():
            watcher.changed |= dict.fromkeys(changes)

    def apply(self, *roots: str) -> None:
        """Apply them all, or those under these roots."""
        chosen = {watcher for root in roots for watcher in self._by_root[root]}
        grafts: dict[int, Any] = {}
        for watcher in sorted(self._changes, key=lambda watcher: _TURNS.get(type(watcher), 1)):
            if watcher in chosen or not roots:
                if due := dict(self._due(watcher, grafts)):
                    watcher.apply(due)
                watcher.changed |= dict.fromkeys(self._changes[watcher])

    def _due(self, watcher: Watcher, grafts: dict[int, Any]) -> Iterator[tuple[Any, Any]]:
        for key, (value, setting, is_made_again) in self._changes[watcher].items():
            if setting is not None and isinstance(watcher, watchers.Declared):
                yield key, watcher.with_new_settings(value, setting)
            elif setting is not None and watcher.setting(key) not in (setting, None):
                continue
            elif is_made_again:
                yield key, self._graft(watcher.changes().get(key), value, grafts)
            elif not _has_caught_up(watcher, key, value):
                yield key, value

    def _graft(self, live: Any, saved: Any, grafts: dict[int, Any]) -> Any:
        """Give a saved object's state to its live twin, which a hook or a closure may hold."""
        is_new = id(live) not in self._paths and id(saved) not in self._paths
        if live is saved or type(live) is not type(saved) or not is_new:
            return saved
        if id(live) in grafts:
            return live if grafts[id(live)] is saved else saved
        if type(live).__name__ == "Parameter" and arrays.is_tensor(live):
            live.data, live.requires_grad = saved.data, saved.requires_grad
        elif isinstance(live, list):
            grafts[id(live)], twins = saved, [*live, *[None] * len(saved)]
            live[:] = [self._graft(*pair, grafts) for pair in zip(twins, saved, strict=False)]
        elif isinstance(live, dict) or _is_all_in_its_attributes(live):
            grafts[id(live)] = saved
            own, theirs = (x if isinstance(x, dict) else vars(x) for x in (live, saved))
            entries = {key: self._graft(own.get(key), item, grafts) for key, item in theirs.items()}
            watchers.fill(own, entries if isinstance(live, dict) else own | entries)
        else:
            return saved
        return live


def _is_all_in_its_attributes(thing: Any) -> bool:
    kind: Any = type(thing)
    is_plain = kind.__new__ is object.__new__ and not watchers.slots_of(kind)
    return is_plain and bool(kind.__dictoffset__)


def _has_caught_up(watcher: Watcher, key: Any, saved: Any) -> bool:
    """Whether a replay has brought an iterator to its saved place. It is then kept, since a
    running generator may be reading from it."""
    if not isinstance(saved, Iterator):
        return False
    return fingerprint(watcher.changes().get(key), {}) == fingerprint(saved, {})
