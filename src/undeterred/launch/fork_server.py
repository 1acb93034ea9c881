"""The parent of an experiment's trials: `python -m undeterred.launch.fork_server FD TMP MODULE...`.

It imports the slow modules once and forks each trial from itself. It touches no GPU, thread pool,
database or user code, so a copy of it is as good as a new process. When its supervisor goes, for
whatever reason, it kills the trials. It records in the store which of them had finished.
"""

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from undeterred.errors import StorageError
from undeterred.journal import notes, records
from undeterred.journal.files import Journal
from undeterred.journal.spec import SPEC_VARIABLE
from undeterred.launch import child, orphans
from undeterred.launch.protocol import Channel, Exited, Kill, Start, Started
from undeterred.storage import private_files
from undeterred.system.processes import Process

# How long a trial that has closed its run may take to exit, once its supervisor has gone.
_EXIT_SECONDS = 5
_POLL_SECONDS = 0.05


@dataclass
class _Job:
    start: Start
    pids: dict[int, int] = field(default_factory=dict)  # The rank of each that still runs.
    unreported: list[tuple[int, int, int]] = field(default_factory=list)  # Pid, rank and status.
    statuses: list[int] = field(default_factory=list)
    # Held open, so that a last `print` does not fail when the supervisor has gone.
    reading_ends: list[int] = field(default_factory=list)
    was_terminated: bool = False
    # Those that had SIGTERM. A shell dies of it at once, and its command may need longer.
    terminating: list[psutil.Process] = field(default_factory=list)

    def has_note(self, name: str) -> bool:
        return Path(self.start.environment[notes.FOLDER_VARIABLE], name).exists()

    def kill(self) -> None:
        self.terminating = []
        for pid in self.pids:
            _kill(pid)

    def terminate(self) -> None:
        self.was_terminated = True
        self.terminating = [process for pid in self.pids for process in orphans.terminate(pid)]

    def exit_record(self) -> records.Exited | None:
        """Return how it ended, unless it failed or was killed."""
        attempt = self.start.attempt
        is_prepared = attempt.prepared_flag is None or attempt.prepared_flag.exists()
        if not self.was_terminated and (any(self.statuses) or not is_prepared):
            return None
        was_told = self.was_terminated or self.has_note(notes.ACKNOWLEDGED)
        outcome = records.Outcome.PREEMPTED if was_told else records.Outcome.COMPLETED
        return records.Exited(attempt.node, attempt.nodes, outcome)


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._jobs: dict[int, _Job] = {}
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)

    def serve(self) -> Start | None:
        """Return None once the supervisor has gone. In a forked child, return its request."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                is_waiting = any(job.unreported for job in self._jobs.values())
                sources = [self._channel.fileno(), self._woken]
                ready = select.select(sources, [], [], _POLL_SECONDS if is_waiting else None)[0]
                if self._woken in ready:
                    os.read(self._woken, 4096)
                if self._woken in ready or is_waiting:
                    self._reap()
                if self._channel.fileno() in ready:
                    request, fds = self._channel.receive()
                    if isinstance(request, Start):
                        if self._fork(request, fds) == 0:
                            return request
                    elif job := self._jobs.get(request.job):
                        job.kill() if isinstance(request, Kill) else job.terminate()
        self._end_all()
        return None

    def _fork(self, request: Start, fds: list[int]) -> int:
        job = self._jobs.setdefault(request.job, _Job(request))
        job.reading_ends += fds[2:]
        fds, pid = fds[:2], os.fork()
        if pid == 0:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._channel.close()
            os.dup2(fds[0], 1)
            os.dup2(fds[1], 2)
            fds += [self._woken, self._wake]
            fds += [fd for other in self._jobs.values() for fd in other.reading_ends]
        for fd in fds:
            os.close(fd)
        if pid:
            job.pids[pid] = request.rank
            self._channel.send(Started(request.job, Process.of(pid)))
        return pid

    def _end_all(self) -> None:
        """Kill every job. One that is about to exit does so first, or it would be run again."""
        spared = {number for number, job in self._jobs.items() if job.has_note(notes.CLOSED)}
        folders = [Path(job.start.cwd) for job in self._jobs.values()]
        for number in self._jobs.keys() - spared:
            self._jobs[number].kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        self._reap()
        while spared & self._jobs.keys() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._reap()
        for job in self._jobs.values():
            job.kill()
            orphans.kill_descendants(job.start.environment[SPEC_VARIABLE])
        for folder in folders:  # The supervisor may have been killed.
            private_files.take_away(folder)

    def _reap(self) -> None:
        for job in [*self._jobs.values()]:
            for pid in [*job.pids]:
                reaped, status = os.waitpid(pid, os.WNOHANG)
                if reaped:
                    status = os.waitstatus_to_exitcode(status)
                    job.unreported.append((pid, job.pids.pop(pid), status))
            while job.unreported and not any(map(orphans.is_alive, job.terminating)):
                self._report(job, *job.unreported.pop(0))

    def _report(self, job: _Job, pid: int, rank: int, status: int) -> None:
        start, record = job.start, None
        orphans.kill_group(pid)  # Such as its loader workers.
        job.statuses.append(status)
        if len(job.statuses) == start.size:
            del self._jobs[start.job]
            for fd in job.reading_ends:
                os.close(fd)
            # Looking for these is too slow to do after each warm trial that ended well.
            if any(job.statuses) or not start.warm:
                orphans.kill_descendants(start.environment[SPEC_VARIABLE])
            # The supervisor may be suspended, cut off from its catalog, or about to die.
            if (record := job.exit_record()) and start.attempt.journals:
                journal = Journal(start.attempt.journals, start.attempt.uuid)
                with contextlib.suppress(StorageError), contextlib.closing(journal):
                    journal.append(record)
        with contextlib.suppress(ConnectionError):  # The next `receive` finds that it has gone.
            self._channel.send(Exited(start.job, rank, status, record))


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # It may not have made its group yet.
    orphans.kill_group(pid)


def main(argv: list[str]) -> None:
    fd, scratch, *modules = argv
    gc.disable()  # Importing makes many objects and little garbage.
    for name in modules:
        # A trial that needs a broken module reports that itself, with a traceback.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    # PyTorch registers hundreds that only free memory, and each child would run them as it exits.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]  # noqa: SLF001
        finalizer.atexit = False
    # Or each child's first collection would touch, and so copy, every page.
    gc.freeze()
    gc.enable()
    request = _Server(Channel(socket.socket(fileno=int(fd)))).serve()
    if request is not None:
        child.become(request)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Tearing PyTorch down takes half a second, and there is nothing to save.


if __name__ == "__main__":
    main(sys.argv[1:])
