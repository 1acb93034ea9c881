"""Read processes' output as lines, without ever making them wait."""

import os
import re
import selectors
import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from undeterred.tracking.lines import as_shown, split

_RANK_TAG = re.compile(r"\[rank=(\d{1,6})\] ")
_Source = TypeVar("_Source")


def tagged(rank: int, line: str) -> str:
    """A launcher inside this one may have tagged the line already."""
    return line if _RANK_TAG.match(line) else f"[rank={rank}] {line}"


def untagged(line: str) -> tuple[int | None, str]:
    tag = _RANK_TAG.match(line)
    return (int(tag[1]), line[tag.end() :]) if tag else (None, line)


class LineReader(Generic[_Source]):
    """Hands each pipe's lines to `deliver` from a thread of its own, and closes the pipes."""

    def __init__(
        self, pipes: Mapping[int, _Source], deliver: Callable[[_Source, list[str]], None]
    ) -> None:
        self._sources = dict(pipes)
        self._deliver = deliver
        self._unfinished = dict.fromkeys(pipes, b"")
        self._woken, self._wake = os.pipe()
        self._thread = threading.Thread(target=self._read_all, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Deliver what has been written. A daemon may hold a pipe open for ever, so do not wait."""
        os.close(self._wake)
        self._thread.join()

    def _read_all(self) -> None:
        with selectors.DefaultSelector() as selector:
            for fd in (*self._sources, self._woken):
                selector.register(fd, selectors.EVENT_READ)
            finishing = False
            while not finishing:
                for key, _ in selector.select():
                    if key.fd == self._woken:
                        finishing = True
                    elif not self._read(key.fd):
                        selector.unregister(key.fd)
        for fd, source in self._sources.items():
            os.set_blocking(fd, False)
            self._read(fd)
            if self._unfinished[fd]:
                self._deliver(source, [as_shown(self._unfinished[fd])])
            os.close(fd)
        os.close(self._woken)

    def _read(self, fd: int) -> bool:
        try:
            data = os.read(fd, 2**20)  # As much as a pipe can hold.
        except BlockingIOError:
            return False
        lines, self._unfinished[fd] = split(self._unfinished[fd] + data)
        if lines:
            self._deliver(self._sources[fd], lines)
        return bool(data)
