"""What a supervisor and its Slurm nodes exchange on the shared disk: messages and a heartbeat.

Each batch of messages is a numbered file, so batches arrive in order and once. The heartbeat makes
jobs end with their supervisor, however that ends.
"""

import collections
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from undeterred.link.watching import Watch, publish
from undeterred.orchestration.executors.slurm import commands
from undeterred.system import heartbeat
from undeterred.system.disk import writing_to

# The sender of one empty batch, which a job's script leaves as it exits.
SCRIPT = "script"
# Long enough to sit out the failover of a file server.
TIMEOUT_SECONDS = 300
CHECK_SECONDS = 5


class MessageBatch(msgspec.Struct, frozen=True):
    messages: list[bytes] = []
    # The traceback with which an agent has ended.
    failure: str | None = None


_decode = msgspec.msgpack.Decoder(MessageBatch).decode


def commands_folder(allocation: Path, node: int) -> Path:
    return allocation / f"orders-{node}"


def reports_folder(allocation: Path) -> Path:
    return allocation / "reports"


def batch_path(folder: Path, sender: str, number: int) -> Path:
    return folder / f"{sender}.{number}"


class SpoolWriter:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._sent = 0

    def send(self, batch: MessageBatch) -> None:
        publish(batch_path(self._folder, self._name, self._sent), msgspec.msgpack.encode(batch))
        self._sent += 1


class SpoolReader(Watch):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._taken: collections.Counter[str] = collections.Counter()

    def collect(self) -> list[tuple[str, MessageBatch]]:
        """Return new batches with their senders. If a listing misses one, the later ones wait."""
        names, batches = set(self.look()), []
        for sender in sorted({name.partition(".")[0] for name in names}):
            while (path := batch_path(self._folder, sender, self._taken[sender])).name in names:
                content = path.read_bytes()
                batches.append((sender, _decode(content) if content else MessageBatch()))
                path.unlink()
                self._taken[sender] += 1
        return batches


class HeartbeatWriter:
    """Writes the supervisor's heartbeat, which stops if its machine dies.

    If only the supervisor dies, a watchdog removes the heartbeat and runs `last_command`.
    """

    def __init__(self, path: Path, last_command: Sequence[str]) -> None:
        self._path = path
        self._beat()
        heartbeat.start(str(path), self._beat)
        self._watchdog = subprocess.Popen(
            ["sh", "-c", 'read -r _; rm -f "$0"; exec "$@"', path, *last_command],
            env=commands.environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        heartbeat.stop(str(self._path))
        self._watchdog.communicate()

    def _beat(self) -> None:
        with writing_to(self._path.parent):
            self._path.write_text(str(time.time()))


class HeartbeatMonitor:
    """Watches the heartbeat from a node. It looks only for change, so clocks need not agree."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._beat: bytes | None = None
        self._checked = self._changed = time.monotonic()

    def has_stopped(self) -> bool:
        """Whether the heartbeat has timed out. Raises `FileNotFoundError` once it is removed."""
        if time.monotonic() - self._checked > CHECK_SECONDS:
            self._checked = time.monotonic()
            if (beat := self._path.read_bytes()) != self._beat:
                self._beat, self._changed = beat, self._checked
        return self._checked - self._changed > TIMEOUT_SECONDS
