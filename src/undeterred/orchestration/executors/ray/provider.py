"""The supervisor's side: it starts the driver, and keeps what the driver last said."""

import contextlib
import itertools
import multiprocessing
import os
import socket
import subprocess
import tempfile
from typing import Any
from urllib.parse import urlsplit

from undeterred.errors import UndeterredError
from undeterred.launch import environment, orphans
from undeterred.orchestration.executors.provider import ResourceRequest
from undeterred.orchestration.executors.ray.messages import (
    AgentMessage,
    Allocate,
    Capacity,
    Command,
    Ended,
    Granted,
    Join,
    LocalRay,
    Placed,
    Release,
)
from undeterred.orchestration.host.machine import Machine
from undeterred.system import processes

_ANSWER_SECONDS = 5
_JOIN_SECONDS = 90


class RayProvider:
    shares_disk = False

    def __init__(self, request: ResourceRequest) -> None:
        resources = request.config.resources
        cluster = _named_cluster() or _local_cluster(request)
        self._can_grow = not isinstance(cluster, LocalRay)
        # An autoscaler sees only what is asked for, so as much again waits in line.
        self._overbooking = 2 if self._can_grow and resources.slots_per_trial else 1
        self._allocations: dict[int, _Allocation] = {}
        self._numbers = itertools.count(1)
        self._driver = driver = _Driver()
        try:
            needs = resources.slots_per_trial, bool(resources.is_single_node)
            driver.send(Join(cluster, request.experiment.id, *needs))
            if not driver.has_update(_JOIN_SECONDS):
                raise UndeterredError(f"Ray was not ready after {_JOIN_SECONDS} seconds.")
            self.address: str = driver.receive().address
            self.cluster_capacity: Capacity = driver.receive()
        except BaseException:
            driver.kill()
            raise

    def capacity(self) -> int:
        self.poll()
        return max(self.cluster_capacity.fits * self._overbooking, 1)

    def allocate(self) -> "_Allocation":
        if not self.cluster_capacity.fits and not self._can_grow:
            raise UndeterredError(
                f"A Ray that runs only here cannot give {self.cluster_capacity.shortage}."
            )
        number = next(self._numbers)
        self._allocations[number] = _Allocation(self, number)
        self.send(Allocate(number))
        return self._allocations[number]

    def close(self) -> None:
        self._driver.close()

    def send(self, command: Command) -> None:
        if isinstance(command, Release):
            self._allocations.pop(command.allocation, None)
        self._driver.send(command)

    def poll(self) -> None:
        while self._driver.has_update(0):
            update = self._driver.receive()
            if isinstance(update, Capacity):
                self.cluster_capacity = update
            elif allocation := self._allocations.get(update.allocation):
                allocation.note(update)


class _Allocation:
    def __init__(self, provider: RayProvider, number: int) -> None:
        self.nodes: int | None = None
        self._provider = provider
        self._number = number
        self._is_placed = False
        self._received: list[tuple[int, bytes]] = []
        self._error: Exception | None = None

    @property
    def waiting_for(self) -> str:
        return (
            "Ray to start its workers"
            if self._is_placed
            else self._provider.cluster_capacity.shortage
        )

    def send(self, node: int, message: bytes) -> None:
        self._provider.send(AgentMessage(self._number, node, message))

    def receive(self) -> list[tuple[int, bytes]]:
        self._provider.poll()
        received, self._received = self._received, []
        if self._error and not received:
            raise self._error
        return received

    def release(self) -> None:
        self._provider.send(Release(self._number))

    def note(self, update: Placed | Granted | AgentMessage | Ended) -> None:
        match update:
            case Placed():
                self._is_placed = True
            case Granted():
                self.nodes = update.nodes
            case AgentMessage():
                self._received.append((update.node, update.message))
            case Ended():
                self._error = update.error


class _Driver:
    """The driver's process. It ends when its connection to this one closes, for any reason."""

    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                processes.command_for(f"{__package__}.driver", str(theirs.fileno())),
                cwd="/",  # Ray puts a driver's folder on the path of its workers.
                env=environment.inherited(),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that Ctrl-C reaches the supervisor alone.
            )

    def send(self, message: Join | Command) -> None:
        with contextlib.suppress(ConnectionError):  # The next `receive` reports it.
            self._connection.send(message)

    def has_update(self, timeout: float) -> bool:
        return self._connection.poll(timeout)

    def receive(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            raise UndeterredError(
                f"The connection to Ray has ended. {self._last_output_line()}"
            ) from None
        if isinstance(message, UndeterredError):
            raise message
        return message

    def close(self) -> None:
        self._connection.close()
        self._process.wait()
        self._output.close()

    def kill(self) -> None:
        orphans.kill_group(self._process.pid)
        self.close()

    def _last_output_line(self) -> str:
        self._output.seek(0)
        return self._output.read().decode(errors="replace").strip().rpartition("\n")[2]


def _named_cluster() -> str | None:
    """RAY_ADDRESS, once something has answered there: Ray itself would keep trying for minutes."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address in ("local", "auto"):
        return None if address == "local" else address
    if "://" in address:
        raise UndeterredError(
            f"RAY_ADDRESS is {address}, which is for use from outside a cluster, but trials must "
            "reach this machine. Run this on one of its nodes, with RAY_ADDRESS=auto."
        )
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise UndeterredError(f"RAY_ADDRESS must be HOST:PORT or auto, not {address!r}.")
    try:
        socket.create_connection((host, port), _ANSWER_SECONDS).close()
    except OSError as error:
        raise UndeterredError(
            f"No Ray answers at RAY_ADDRESS, {address}: {error.strerror or error}."
        ) from None
    return address


def _local_cluster(request: ResourceRequest) -> LocalRay:
    """Size a local Ray. As without Ray, there are as many CPU slots as anyone asks for."""
    machine = Machine.detect()
    asked = max(request.experiment.slots or 0, int(request.config.resources.slots_per_trial))
    return LocalRay(cpus=max(machine.cores, asked), gpus=len(machine.gpus))
