"""Let one process at a time do what would be harmless, but wasteful, for several to do."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from undeterred.system.disk import writing_to


@contextlib.contextmanager
def file_lock(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Lock `path`, and yield whether that succeeded. Forks do not inherit it, unlike `flock`.

    It is for work that would be wasteful, but harmless, for several processes to do.
    """
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("w")
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            is_ours = False
        else:
            is_ours = True
        yield is_ours
