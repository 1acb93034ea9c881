"""The one task that Slurm starts on each node. It relays messages to and from that node's agent."""

import contextlib
import errno
import ipaddress
import os
import signal
import socket
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import msgspec

from undeterred.errors import UndeterredError
from undeterred.orchestration.executors import messages
from undeterred.orchestration.executors.agent import Agent
from undeterred.orchestration.executors.slurm import spool
from undeterred.orchestration.executors.slurm.spool import HeartbeatMonitor
from undeterred.system import gpus

# Slurm may signal every process of a job. Unlike the usual USR1 or USR2, this one kills none.
WARNING_SIGNAL = signal.SIGURG


class Assignment(msgspec.Struct, frozen=True):
    folder: str
    heartbeat: str
    slots: int
    on_gpus: bool
    # On a node that other allocations use too: the first of its slots to take, and how many it has.
    portions: dict[str, tuple[int, int]] = {}


def main(assigned: str) -> None:
    assignment = msgspec.json.decode(assigned, type=Assignment)
    folder, node = Path(assignment.folder), int(os.environ["SLURM_PROCID"])
    reports = spool.SpoolWriter(spool.reports_folder(folder), str(node))
    reader = spool.SpoolReader(spool.commands_folder(folder, node))
    try:
        with contextlib.closing(_agent_for(assignment)) as agent:
            _Relay(agent, reader, reports, node).run(HeartbeatMonitor(Path(assignment.heartbeat)))
    except Exception as error:
        cause = str(error) if isinstance(error, UndeterredError) else traceback.format_exc()
        if folder.exists():
            reports.send(spool.MessageBatch(failure=cause))
            raise


class _Relay:
    def __init__(
        self, agent: Agent, reader: spool.SpoolReader, reports: spool.SpoolWriter, node: int
    ) -> None:
        self._agent = agent
        self._commands = reader
        self._reports = reports
        self._node = node
        self._is_terminated = False
        signal.signal(WARNING_SIGNAL, lambda *_: agent.drain())
        signal.signal(signal.SIGTERM, self._note_termination)

    def run(self, monitor: HeartbeatMonitor) -> None:
        while (batches := self._collect(monitor)) is not None:
            for _, batch in batches:
                self._commands.hurry()
                for message in batch.messages:
                    self._agent.take(message)
            try:
                outgoing = [*self._work()]
            except Exception:
                time.sleep(1)  # Slurm may have ended the agent's helpers first.
                if self._is_terminated:
                    return
                raise
            if outgoing:
                self._reports.send(
                    spool.MessageBatch([self._qualified(message) for message in outgoing])
                )

    def _collect(self, monitor: HeartbeatMonitor) -> list[tuple[str, spool.MessageBatch]] | None:
        """Return new commands, or None once the allocation is released or its supervisor gone."""
        try:
            return None if monitor.has_stopped() else self._commands.collect()
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            return None

    def _work(self) -> Iterator[bytes]:
        """Run the agent until the next poll, so that a trial that prints much makes few files."""
        yield from self._agent.step(self._commands.pause)
        while pause := self._commands.pause:
            yield from self._agent.step(pause)

    def _note_termination(self, *_: object) -> None:
        """Drain the node: a preempted or cancelled job may still have time for a checkpoint."""
        self._is_terminated = True
        self._agent.drain()

    def _qualified(self, message: bytes) -> bytes:
        """Turn an exit after SIGTERM into a loss, as its status says nothing, even if it is 0.

        Only the chief's node does so: a loss elsewhere would kill the chief in mid-checkpoint.
        """
        is_doubtful = self._is_terminated and self._node == 0
        if is_doubtful and isinstance(messages.decode_report(message), messages.Finished):
            return messages.encode(messages.Finished(loss="Slurm has taken its job back."))
        return message


def _agent_for(assignment: Assignment) -> Agent:
    name, slots = os.environ["SLURMD_NODENAME"], assignment.slots
    first, of = assignment.portions.get(name, (0, max(slots, 1)))
    cores = max(int(os.environ["SLURM_CPUS_ON_NODE"]) * max(slots, 1) // of, 1)
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():  # As from slurm.setup.
        cores = int(threads) * max(slots, 1)
    if not assignment.on_gpus:
        return Agent(_address(), [], slots, cores)
    given = gpus.visible() or [*filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))]
    if len(given) < first + slots:
        raise UndeterredError(f"Slurm gave {len(given)} GPUs on {name}, not {first + slots}.")
    return Agent(_address(), given[first : first + slots], slots, cores)


def _address() -> str:
    """Return this node's address, or its name if that resolves to loopback only here."""
    name = socket.gethostname()
    address = socket.gethostbyname(name)
    return name if ipaddress.ip_address(address).is_loopback else address
