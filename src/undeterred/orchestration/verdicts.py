"""Let a trial wait, after a validation, until the searcher has judged it."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path


class Verdicts:
    """A trial connects, and carries on when the supervisor hangs up. Nothing is sent."""

    def __init__(self, path: Path) -> None:
        self.path = str(path)
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)

    def fileno(self) -> int:
        return self._listener.fileno()

    @contextlib.contextmanager
    def holding_the_waiting(self) -> Iterator[bool]:
        """Yield whether any trial is waiting. Those that are go on when the block ends."""
        with contextlib.ExitStack() as stack:
            waiting = False
            with contextlib.suppress(BlockingIOError):
                while True:
                    stack.enter_context(self._listener.accept()[0])
                    waiting = True
            yield waiting

    def close(self) -> None:
        self._listener.close()
