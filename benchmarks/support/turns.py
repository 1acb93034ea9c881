"""A contender's side of taking turns. It runs in peers' environments, so it needs no package."""

import json
import os
import socket

SOCKET_VARIABLE = "BENCHMARK_SOCKET"


class Turns:
    """Making one waits for the first turn."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(os.environ[SOCKET_VARIABLE])
        self._wait()

    def hand_back(self, **measured: float) -> None:
        """End this turn with what it measured, and wait for the next."""
        self._socket.sendall(json.dumps(measured).encode() + b"\n")
        self._wait()

    def _wait(self) -> None:
        if not self._socket.recv(1):
            raise SystemExit("The benchmark has ended.")
