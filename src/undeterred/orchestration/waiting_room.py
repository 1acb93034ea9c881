"""Where a trial waits until its supervisor has caught up with everything it has reported."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator
from pathlib import Path


class WaitingRoom:
    """A trial connects, and is sent the experiment's best validation once the searcher has acted.

    Opening the catalog to look that up would cost a short trial more than all else it does.
    """

    def __init__(self, path: Path, best_validation: Callable[[], float | None]) -> None:
        self.path = str(path)
        self._best_validation = best_validation
        self._listener = socket.create_server(self.path, family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)

    def fileno(self) -> int:
        return self._listener.fileno()

    @contextlib.contextmanager
    def holding(self) -> Iterator[bool]:
        """Yield whether any trial is waiting. Those that are go on when the block ends."""
        with contextlib.ExitStack() as stack:
            waiting = []
            with contextlib.suppress(BlockingIOError):
                while True:
                    waiting.append(stack.enter_context(self._listener.accept()[0]))
            yield bool(waiting)
            answer = json.dumps(self._best_validation()).encode() if waiting else b""
            for trial in waiting:
                with contextlib.suppress(ConnectionError):
                    trial.sendall(answer)

    def close(self) -> None:
        self._listener.close()
