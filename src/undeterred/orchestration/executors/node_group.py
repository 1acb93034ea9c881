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

# Adds to an order what its nodes need in order to reach the store.
Equipping = Callable[[messages.Start, AttemptRow], messages.Start]

# A node may be suspended or cut off, and its scheduler in no hurry to say so.
_KILL_SECONDS = 120


class NodeGroup:
    def __init__(self, allocation: Allocation, equipped: Equipping) -> None:
        self.allocation = allocation
        self._equipped = equipped
        self._ready: dict[int, messages.Ready] = {}
        self._seats: list[messages.Ready] = []
        self._listener: Listener | None = None
        self._started: dict[int, messages.Started] = {}
        self._finished: dict[int, messages.Finished] = {}
        self._must_end_by = math.inf
        self._is_terminated = False
        self.requested = time.monotonic()
        self.is_reserved = False
        # Whether it is not to be given another trial.
        self.is_spent = False
        self.loss: str | None = None

    @property
    def is_ready(self) -> bool:
        return len(self._ready) == self.allocation.nodes and not self.is_spent

    @property
    def has_been_granted(self) -> bool:
        return bool(self._seats) or self.is_ready

    @property
    def slots(self) -> int:
        return sum(seat.slots for seat in self._seats)

    @property
    def on_gpus(self) -> bool:
        return any(seat.gpus for seat in self._seats)

    @property
    def threads(self) -> int:
        return max(min(seat.cores // max(seat.slots, 1) for seat in self._seats), 1)

    def reserve(self) -> "NodeGroup":
        self._seats = [self._ready[node] for node in range(len(self._ready))]
        self.is_reserved = True
        return self

    def start(self, order: messages.Start, attempt: AttemptRow, listener: Listener) -> None:
        order.spec.save()  # What answers its nodes' questions reads this one.
        order, seats = self._equipped(order, attempt), self._seats
        self._listener, self._ready, self._started, self._finished = listener, {}, {}, {}
        self._is_terminated = False
        addresses, counts = [seat.address for seat in seats], [seat.slots for seat in seats]
        secret = secrets.token_hex()
        for node, seat in enumerate(seats):
            spec = msgspec.structs.replace(
                order.spec,
                slots=list(range(seat.slots)),
                gpu_uuids=seat.gpus,
                supervisor_socket=None,
                placement=Placement(node, addresses, counts, seats[0].free_ports, secret),
            )
            self.allocation.send(node, messages.encode(order.about(spec)))

    def preempt(self) -> None:
        self._tell_those_running(messages.Preempt())

    def terminate(self) -> None:
        self._is_terminated = True
        self._tell_those_running(messages.Terminate())

    def kill(self) -> None:
        self._must_end_by = time.monotonic() + _KILL_SECONDS
        self._tell_those_running(messages.Kill())

    def give_back(self) -> None:
        self.is_reserved = False

    def listen(self) -> bool:
        """Pass on what its agents have said. Return whether the supervisor should act at once."""
        before = (self._listener, self.is_ready, self.is_spent)
        try:
            for node, message in self.allocation.receive() if self.loss is None else ():
                self._hear(node, messages.decode_report(message))
        except AllocationLost as loss:
            self._lose(str(loss))
        if time.monotonic() > self._must_end_by:
            self._lose("Its node did not answer the order to kill it.")
        return before != (self._listener, self.is_ready, self.is_spent)

    def _lose(self, cause: str) -> None:
        self.is_spent, self.loss = True, cause
        self._finish(messages.Finished(loss=cause))

    def _hear(self, node: int, report: messages.Event | messages.Ready) -> None:
        if isinstance(report, messages.Ready):
            self._ready[node] = report
            return
        self.is_spent |= isinstance(report, messages.Leaving)
        if self._listener is None:
            return
        if isinstance(report, messages.Started):
            self._started[node] = report
            if len(self._started) == len(self._seats):
                processes = [p for _, of in sorted(self._started.items()) for p in of.processes]
                self._listener(messages.Started(processes, self._started[0].machine))
        elif isinstance(report, messages.Finished):
            self._note_end(node, report)
        else:
            self._listener(report)

    def _note_end(self, node: int, report: messages.Finished) -> None:
        self._finished[node] = report
        self.is_spent |= report.loss is not None
        has_failed = any(exit_.status for exit_ in report.exits) and not self._is_terminated
        if report.refusal or report.loss or has_failed:
            self._tell_those_running(messages.Kill())
        if len(reports := self._finished.values()) == len(self._seats):
            self._finish(
                messages.Finished(
                    [exit_ for report in reports for exit_ in report.exits],
                    refusal=next((report.refusal for report in reports if report.refusal), None),
                    loss=next((report.loss for report in reports if report.loss), None),
                )
            )

    def _finish(self, finished: messages.Finished) -> None:
        listener, self._listener, self._must_end_by = self._listener, None, math.inf
        if listener is not None:
            listener(finished)

    def _tell_those_running(self, order: messages.Order) -> None:
        for node in range(len(self._seats)) if self._listener else ():
            if node not in self._finished:
                self.allocation.send(node, messages.encode(order))
