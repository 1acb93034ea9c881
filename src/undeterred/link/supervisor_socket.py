"""The socket on which a trial waits until its supervisor has seen all that it has reported."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator
from pathlib import Path


def wait_for_supervisor(path: str | None, judging: int = 0) -> bytes | None:
    """Return the experiment's best validation as JSON, or nothing if the supervisor has gone.

    `judging` is the id of a trial whose searcher must first decide whether it goes on.
    """
    if path is not None:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as supervisor:
            supervisor.connect(path)
            supervisor.sendall(judging.to_bytes(8, "little"))
            return supervisor.recv(64, socket.MSG_WAITALL)
    return None


class SupervisorSocket:
    """The supervisor's end, which sends the experiment's best once the searcher has acted.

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
    def holding(self) -> Iterator[list[int]]:
        """Yield the id of each trial that waits to be judged, and 0 for each that only asks.

        They go on when the block ends.
        """
        with contextlib.ExitStack() as stack:
            waiting = []
            with contextlib.suppress(BlockingIOError):
                while True:
                    waiting.append(stack.enter_context(self._listener.accept()[0]))
            yield [_trial_id(trial) for trial in waiting]
            answer = json.dumps(self._best_validation()).encode() if waiting else b""
            for trial in waiting:
                with contextlib.suppress(ConnectionError):
                    trial.sendall(answer)

    def close(self) -> None:
        self._listener.close()


def _trial_id(connection: socket.socket) -> int:
    connection.settimeout(1)  # It is sent at once, unless the trial has been suspended.
    try:
        return int.from_bytes(connection.recv(8), "little")
    except OSError:
        return 0
