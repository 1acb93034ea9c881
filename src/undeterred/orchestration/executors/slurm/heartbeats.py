"""Make jobs end with their supervisor, however it ends."""

import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from undeterred.orchestration.executors.slurm import commands
from undeterred.system import heartbeat
from undeterred.system.disk import writing_to

# Long enough to sit out the failover of a file server.
PATIENCE_SECONDS = 300
CHECK_SECONDS = 5


class HeartbeatWriter:
    """If only the supervisor dies, a watchdog removes its heartbeat and runs `last_command`.

    If its whole machine does, the heartbeat stands still.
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
    """A node's end of the lifeline. It looks only for change, so the clocks need not agree."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._beat: bytes | None = None
        self._checked = self._changed = time.monotonic()

    def has_stopped(self) -> bool:
        """Raises `FileNotFoundError` once the watchdog has acted."""
        if time.monotonic() - self._checked > CHECK_SECONDS:
            self._checked = time.monotonic()
            if (beat := self._path.read_bytes()) != self._beat:
                self._beat, self._changed = beat, self._checked
        return self._checked - self._changed > PATIENCE_SECONDS
