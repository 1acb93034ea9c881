"""Name a process so that the name is never reused, and ask whether it still runs."""

import functools
import os
import socket
import sys
from pathlib import Path

import msgspec

# This process's id. Logging checks it on every call, and `os.getpid` is a system call.
own_pid = os.getpid()


def _note_fork() -> None:
    global own_pid
    own_pid = os.getpid()


os.register_at_fork(after_in_child=_note_fork)


class Process(msgspec.Struct, frozen=True):
    host: str
    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "Process":
        return cls(socket.gethostname(), pid, _birth(pid) or "")

    @classmethod
    def current(cls) -> "Process":
        return cls.of(os.getpid())

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def machine(self) -> str:
        """A name that is the same for all processes that share a monotonic clock."""
        return self.birth.rpartition("+")[0]

    def runs_here(self) -> bool:
        return _birth(self.pid) == self.birth

    def may_be_alive(self) -> bool:
        """False only for a process known to have ended: another host's cannot be checked."""
        return self.runs_here() or not _is_this_host(self)


@functools.cache
def this_machine() -> str:
    return Process.of(os.getpid()).machine


if sys.platform == "linux":
    # psutil derives start times from the wall clock, so a clock change would make a live process
    # look like another one. Ticks since boot do not move.
    _BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def _birth(pid: int) -> str | None:
        try:
            stat = Path(f"/proc/{pid}/stat").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            return None
        state, *fields = stat.rpartition(b")")[2].split()
        return None if state == b"Z" else f"{_BOOT}+{int(fields[18])}"

    def _is_this_host(process: Process) -> bool:
        return process.host == socket.gethostname()

else:

    def _birth(pid: int) -> str | None:
        import psutil

        try:
            process = psutil.Process(pid)
            return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
        except psutil.NoSuchProcess:
            return None

    def _is_this_host(process: Process) -> bool:
        # A Mac's host name follows the network it joins, so it identifies nothing.
        return True
