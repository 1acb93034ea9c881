"""Read processes' output as lines, without ever making them wait."""

import codecs
import os
import re
import select
import selectors
import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from undeterred.tracking.lines import Screen

_RANK_TAG = re.compile(r"\[rank=(\d{1,6})\] ")
# A display writes a frame in a few pieces, and with no pause between them.
_PIECES_OF_A_FRAME = 4
_PAUSE_MILLISECONDS = 100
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
        self._screens = {fd: Screen() for fd in pipes}
        self._decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in pipes}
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
        for fd, screen in self._screens.items():
            os.set_blocking(fd, False)
            self._read(fd)
            self._pass_on(fd, screen.finish())
            os.close(fd)
        os.close(self._woken)

    def _read(self, fd: int) -> bool:
        """Read to the end of a frame, so that a bar's last state precedes other pipes' lines."""
        screen = self._screens[fd]
        for _ in range(_PIECES_OF_A_FRAME):
            try:
                data = os.read(fd, 2**20)  # As much as a pipe can hold.
            except BlockingIOError:
                return False
            self._pass_on(fd, screen.write(self._decoders[fd].decode(data, final=not data)))
            if not (data and screen.may_be_drawing() and _has_more_soon(fd)):
                self._pass_on(fd, screen.settle())
                break
        return bool(data)

    def _pass_on(self, fd: int, lines: list[str]) -> None:
        if lines:
            self._deliver(self._sources[fd], lines)


def _has_more_soon(fd: int) -> bool:
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(_PAUSE_MILLISECONDS))
