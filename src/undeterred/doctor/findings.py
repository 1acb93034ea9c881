"""What a check finds, and where a repair puts what it takes away."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from undeterred.system.disk import sync_path, writing_to
from undeterred.system.home import Home

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True)
class Finding:
    """A problem in a store. `repair` returns what it did, or raises an `UndeterredError`."""

    kind: str
    message: str
    repair: Callable[[], str] | None = None


class Progress(Protocol):
    def __call__(self, items: Sequence[_Item], description: str) -> Iterable[_Item]: ...


def set_aside(home: Home, path: Path) -> Path:
    """Move something in the store to the same path under `lost+found`, replacing nothing."""
    wanted = home.lost_and_found / path.relative_to(home.root)
    numbered = (wanted.with_name(f"{wanted.name}.{n}") for n in itertools.count(2))
    target = next(one for one in itertools.chain([wanted], numbered) if not os.path.lexists(one))
    with writing_to(home.lost_and_found):
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        sync_path(target.parent)
    return target
