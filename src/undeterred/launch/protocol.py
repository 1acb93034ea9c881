"""What a spawner and its fork server say to each other."""

import os
import socket
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from undeterred.journal import records
from undeterred.system.processes import Process


@dataclass(frozen=True)
class Attempt:
    """What the fork server needs in order to record that a job has ended well."""

    uuid: str
    node: int
    nodes: int
    # None where the record must wait until the node has delivered everything else.
    journals: Path | None
    # Without this file, an exit with status 0 was only the startup hook's.
    prepared_flag: Path | None


@dataclass(frozen=True)
class Start:
    """Start a process. It is sent with its stdout and stderr pipes, and then their far ends."""

    job: int
    rank: int
    size: int
    attempt: Attempt
    argv: list[str]
    cwd: str
    environment: dict[str, str]
    # Whether `argv`, a Python command, may be carried out by a copy of the server.
    warm: bool


@dataclass(frozen=True)
class Kill:
    job: int


@dataclass(frozen=True)
class Terminate:
    """Send a job SIGTERM, and count it as stopped however it exits."""

    job: int


@dataclass(frozen=True)
class Started:
    job: int
    process: Process


@dataclass(frozen=True)
class Exited:
    job: int
    rank: int
    status: int
    # With the last process of a job that has ended well.
    record: records.Exited | None


class Channel:
    """One end of a socket pair, which carries objects and file descriptors."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._connection = Connection(os.dup(end.fileno()))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any, fds: tuple[int, ...] = ()) -> None:
        socket.send_fds(self._socket, [b"."], fds)
        self._connection.send(message)

    def receive(self) -> tuple[Any, list[int]]:
        """Raises `EOFError` or `ConnectionError` once the other end has gone."""
        fds = socket.recv_fds(self._socket, 1, 4)[1]
        return self._connection.recv(), fds

    def close(self) -> None:
        self._connection.close()
        self._socket.close()
