"""The program on each node of an allocation. It runs that node's ranks of one trial at a time."""

import collections
import contextlib
import os
import select
import socket
import time
from pathlib import Path

from undeterred.errors import InvalidExperimentException, UndeterredError
from undeterred.journal.spec import AttemptSpec
from undeterred.launch import environment
from undeterred.link.http import nodes
from undeterred.orchestration.executors import messages
from undeterred.orchestration.executors.node import Node, NodeAttempt
from undeterred.orchestration.host.launch_config import LaunchConfig
from undeterred.system.home import Home

# A machine's processes are not all killed at the same instant. If the agent is about to follow
# its trial, the supervisor must hear of a lost node, and not of a trial that failed.
_SIGNAL_GRACE_SECONDS = 1
_OVER_HTTP = ("undeterred.link.http.transport", "undeterred.catalog.rows")
_ON_SHARED_DISK = ("undeterred.link.file_rpc", "undeterred.catalog.rows")


class Agent:
    """Runs a supervisor's commands on one node, and reports the events that follow.

    `gpus` has one for each slot, or none. `cores` is what the slots have in all.
    """

    def __init__(self, address: str, gpus: list[str], slots: int, cores: int) -> None:
        self._resources = (address, slots, gpus, cores)
        self._gpus = gpus
        self._cores = cores
        self._commands: collections.deque[bytes] = collections.deque()
        self._reports: collections.deque[messages.Event | messages.Ready] = collections.deque()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._woken, False)
        os.set_blocking(self._wake, False)
        self._node: Node | None = None
        self._running: tuple[NodeAttempt, AttemptSpec] | None = None
        self._report_ready()

    def take(self, message: bytes) -> None:
        """Queue an encoded command. Safe in any thread."""
        self._commands.append(message)
        self._wake_up()

    def drain(self) -> None:
        """Report that the machine will be taken away soon. Safe in a signal handler."""
        self._report(messages.Draining())

    def step(self, timeout: float) -> list[bytes]:
        """Run the queued commands, and return the encoded events for the supervisor."""
        if self._node is None:
            select.select([self._woken], [], [], timeout)
        else:
            self._node.wait(timeout, also=[self._woken])
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 2**16)
        while self._commands:
            self._execute(messages.decode_command(self._commands.popleft()))
        return [messages.encode(self._reports.popleft()) for _ in range(len(self._reports))]

    def close(self) -> None:
        if self._node is not None:
            self._node.close()

    def _execute(self, command: messages.Command) -> None:
        if isinstance(command, messages.Start):
            try:
                self._start(command)
            except InvalidExperimentException as error:
                refusal = f"Trials cannot start on {socket.gethostname()}: {error}"
                self._end(messages.Finished(refusal=refusal))
            except UndeterredError as error:
                self._end(messages.Finished(loss=str(error)))
        elif self._running is not None:  # It may have ended while the command was on its way.
            attempt = self._running[0]
            if isinstance(command, messages.Kill):
                attempt.kill()
            elif isinstance(command, messages.Terminate):
                attempt.terminate()
            else:
                attempt.preempt()

    def _start(self, command: messages.Start) -> None:
        spec = nodes.arrive(command.spec) if command.spec.server else command.spec
        try:
            if self._node is None:
                os.environ.update(command.variables)
                home, has_gpus = Home(Path(spec.home)), bool(self._gpus)
                launch_config = LaunchConfig(
                    home, command.experiment, command.secrets, has_gpus, self._cores
                )
                self._node = Node(
                    launch_config, also_preloaded=_OVER_HTTP if spec.server else _ON_SHARED_DISK
                )
            self._running = self._node.start(command.with_spec(spec), self._on_event), spec
        except UndeterredError:
            if spec.server:
                nodes.depart(spec)
            raise

    def _on_event(self, event: messages.Event) -> None:
        if not isinstance(event, messages.Finished):
            self._report(event)
            return
        assert self._running is not None
        (attempt, spec), self._running = self._running, None
        if any(exit_.status < 0 for exit_ in event.exits):
            time.sleep(_SIGNAL_GRACE_SECONDS)
        try:
            if spec.server:
                nodes.depart(spec, last=attempt.job.exit_record)
        except UndeterredError as error:
            event = messages.Finished(event.exits, loss=str(error))
        self._end(event)

    def _end(self, finished: messages.Finished) -> None:
        self._report(finished)
        self._report_ready()

    def _report_ready(self) -> None:
        first, second = environment.free_ports(2)
        self._report(messages.Ready(*self._resources, (first, second)))

    def _report(self, report: messages.Event | messages.Ready) -> None:
        self._reports.append(report)
        self._wake_up()

    def _wake_up(self) -> None:
        with contextlib.suppress(BlockingIOError):  # Then it has been woken already.
            os.write(self._wake, b".")
