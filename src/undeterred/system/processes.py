"""Processes: their lasting identity, whether they still run, their user, and starting our own."""

import contextvars
import functools
import getpass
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
    """The identity of a process. `birth` tells it from a later one with the same pid."""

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
        """Return False only if the process is known to have ended, which needs its own host."""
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


# Set by a server to whoever made the request that it is carrying out.
caller: contextvars.ContextVar[str] = contextvars.ContextVar("caller")


def user_name() -> str:
    """Return the caller's name, or only a number in a container started with `--user 1234`."""
    try:
        return caller.get(None) or getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def command_for(module: str, *arguments: str) -> list[str]:
    """Return a command that calls `module.main` in this copy of Undeterred, from any folder."""
    program = f"import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; "
    program += f"from {module} import main; main(*sys.argv[1:])"
    return [sys.executable, "-c", program, *arguments]
