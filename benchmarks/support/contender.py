"""The benchmark's side of taking turns.

Contenders stay alive, and only one works at a time. Turns are short, so a change in the machine's
speed reaches all alike, and nobody's start-up has to be repeated.
"""

import contextlib
import json
import random
import select
import socket
import subprocess
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from benchmarks.support.turns import SOCKET_VARIABLE
from benchmarks.support.workspace import Workspace, workspace

_Key = TypeVar("_Key")
_Result = TypeVar("_Result")
Start = Callable[[Workspace], subprocess.Popen[bytes]]


class Contender:
    """A process that uses `Turns`."""

    def __init__(self, space: Workspace, start: Start) -> None:
        self.space = space
        path = space.folder / "turns"
        path.unlink(missing_ok=True)
        space.variables[SOCKET_VARIABLE] = str(path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        self.process = start(space)

    def ready(self) -> "Contender":
        """Wait until it asks for its first turn."""
        with self._listener as listener:
            while not select.select([listener], [], [], 0.5)[0]:
                if self.process.poll() is not None:
                    raise self.space.failure(self.process)
            with listener.accept()[0] as connection:
                self._stream = connection.makefile("rwb", buffering=0)
        return self

    def take_turn(self) -> dict[str, float]:
        self._stream.write(b"!")
        if not (line := self._stream.readline()):
            self.process.wait()
            raise self.space.failure(self.process)
        return json.loads(line)


@contextlib.contextmanager
def lined_up(starts: Mapping[_Key, Start]) -> Iterator[dict[_Key, Contender]]:
    """Each contender in a workspace of its own, waiting for its first turn."""
    with contextlib.ExitStack() as stack:
        started = {
            key: Contender(stack.enter_context(workspace()), start) for key, start in starts.items()
        }
        yield {key: contender.ready() for key, contender in started.items()}


def interleaved(
    measures: Mapping[_Key, Callable[[], _Result]], rounds: int
) -> dict[_Key, list[_Result]]:
    """Each round has a new order, so that nobody always follows the same neighbour."""
    results: dict[_Key, list[_Result]] = {key: [] for key in measures}
    shuffling = random.Random(0)
    for _ in range(rounds):
        for key in shuffling.sample(list(measures), len(measures)):
            results[key].append(measures[key]())
    return results
