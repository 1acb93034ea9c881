"""Pass files between hosts, in the only ways that NFS keeps coherent and with no locks.

A host remembers for up to a minute that a name was absent, and how long a file was. But opening a
file or a folder asks the server again, and closing a file sends all of it. So a file is written
whole under another name, and is found by listing its folder, never by `stat`.
"""

import os
import time
from pathlib import Path

from undeterred.system.disk import atomic_write, writing_to

_SHORTEST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
_NUDGE_SECONDS = 30


def publish(path: Path, content: bytes) -> None:
    with writing_to(path.parent), atomic_write(path) as partial:
        partial.write_bytes(content)


class Watch:
    """Lists a folder: often just after `hurry`, and then more and more seldom."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._hurried = self._nudged = time.monotonic()
        self._looked = 0.0

    @property
    def pause(self) -> float:
        """The seconds until it is worth looking again."""
        gap = min(max((self._looked - self._hurried) / 5, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        return max(self._looked + gap - time.monotonic(), 0)

    def hurry(self) -> None:
        self._hurried = time.monotonic()

    def look(self) -> list[str]:
        """Return the names that have been published in the folder."""
        self._looked = time.monotonic()
        if self._looked - self._nudged > _NUDGE_SECONDS:
            # A cached listing can hide a change that fell in the same tick of the server's clock.
            os.utime(self._folder)
            self._nudged = self._looked
        return [path.name for path in self._folder.iterdir() if not path.name.startswith(".")]
