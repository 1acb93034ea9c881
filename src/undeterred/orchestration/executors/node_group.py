"""The agents of one allocation, as their supervisor sees them. They run a trial together."""

import math
import secrets
import time
from collections.abc import Callable

import msgspec

from undeterred.catalog.rows import AttemptRow
from undeterred.journal.spec import Placement
from undeterred.orchestration.executors import messages
from undeterred.orchestration.executors.base import Listener
from undeterred.orchestration.executors.provider import Allocation, AllocationLost

# Adds to a command what its nodes need in order to reach the store.
AddCredentials = Callable[[messages.Start, AttemptRow], messages.Start]

# A node may be suspended or cut off, and its scheduler in no hurry to say so.
_KILL_SECONDS = 120


class NodeGroup:
    """A reservation on a cluster. It sends commands to every node, and merges their events."""

    def __init__(self, allocation: Allocation, add_credentials: AddCredentials) -> None:
        self.allocation = allocation
        self._add_credentials = add_credentials
        self._ready: dict[int, messages.Ready] = {}
        self._nodes: list[messages.Ready] = []
        self._listener: Listener | None = None
        self._started: dict[int, messages.Started] = {}
        self._finished: dict[int, messages.Finished] = {}
        self._kill_deadline = math.inf
        self._is_terminated = False
        self.requested = time.monotonic()
        self.is_reserved = False
        # Whether it is not to be given another trial.
        self.is_retired = False
        self.loss: str | None = None

    @property
    def is_ready(self) -> bool:
        return len(self._ready) == self.allocation.nodes and not self.is_retired

    @property
    def has_been_granted(self) -> bool:
        return bool(self._nodes) or self.is_ready

    @property
    def slots(self) -> int:
        return sum(ready.slots for ready in self._nodes)

    @property
    def on_gpus(self) -> bool:
        return any(ready.gpus for ready in self._nodes)

    @property
    def threads(self) -> int:
        return max(min(ready.cores // max(ready.slots, 1) for ready in self._nodes), 1)

    def reserve(self) -> "NodeGroup":
        self._nodes = [self._ready[node] for node in range(len(self._ready))]
        self.is_reserved = True
        return self

    def start(self, command: messages.Start, attempt: AttemptRow, listener: Listener) -> None:
        command.spec.save()  # What answers its nodes' questions reads this one.
        command, nodes = self._add_credentials(command, attempt), self._nodes
        self._listener, self._ready, self._started, self._finished = listener, {}, {}, {}
        self._is_terminated = False
        addresses, counts = [ready.address for ready in nodes], [ready.slots for ready in nodes]
        secret = secrets.token_hex()
        for node, ready in enumerate(nodes):
            spec = msgspec.structs.replace(
                command.spec,
                slots=list(range(ready.slots)),
                gpu_uuids=ready.gpus,
                supervisor_socket=None,
                placement=Placement(node, addresses, counts, nodes[0].free_ports, secret),
            )
            self.allocation.send(node, messages.encode(command.with_spec(spec)))

    def preempt(self) -> None:
        self._broadcast(messages.Preempt())

    def terminate(self) -> None:
        self._is_terminated = True
        self._broadcast(messages.Terminate())

    def kill(self) -> None:
        self._kill_deadline = time.monotonic() + _KILL_SECONDS
        self._broadcast(messages.Kill())

    def release(self) -> None:
        self.is_reserved = False

    def poll(self) -> bool:
        """Pass on the agents' events. Return whether the supervisor should act at once."""
        before = (self._listener, self.is_ready, self.is_retired)
        try:
            for node, message in self.allocation.receive() if self.loss is None else ():
                self._on_event(node, messages.decode_report(message))
        except AllocationLost as loss:
            self._lose(str(loss))
        if time.monotonic() > self._kill_deadline:
            self._lose("Its node did not answer the order to kill it.")
        return before != (self._listener, self.is_ready, self.is_retired)

    def _lose(self, cause: str) -> None:
        self.is_retired, self.loss = True, cause
        self._finish(messages.Finished(loss=cause))

    def _on_event(self, node: int, report: messages.Event | messages.Ready) -> None:
        if isinstance(report, messages.Ready):
            self._ready[node] = report
            return
        self.is_retired |= isinstance(report, messages.Draining)
        if self._listener is None:
            return
        if isinstance(report, messages.Started):
            self._started[node] = report
            if len(self._started) == len(self._nodes):
                processes = [p for _, of in sorted(self._started.items()) for p in of.processes]
                self._listener(messages.Started(processes, self._started[0].machine))
        elif isinstance(report, messages.Finished):
            self._on_finished(node, report)
        else:
            self._listener(report)

    def _on_finished(self, node: int, report: messages.Finished) -> None:
        self._finished[node] = report
        self.is_retired |= report.loss is not None
        has_failed = any(exit_.status for exit_ in report.exits) and not self._is_terminated
        if report.refusal or report.loss or has_failed:
            self._broadcast(messages.Kill())
        if len(reports := self._finished.values()) == len(self._nodes):
            self._finish(
                messages.Finished(
                    [exit_ for report in reports for exit_ in report.exits],
                    refusal=next((report.refusal for report in reports if report.refusal), None),
                    loss=next((report.loss for report in reports if report.loss), None),
                )
            )

    def _finish(self, finished: messages.Finished) -> None:
        listener, self._listener, self._kill_deadline = self._listener, None, math.inf
        if listener is not None:
            listener(finished)

    def _broadcast(self, command: messages.Command) -> None:
        for node in range(len(self._nodes)) if self._listener else ():
            if node not in self._finished:
                self.allocation.send(node, messages.encode(command))
