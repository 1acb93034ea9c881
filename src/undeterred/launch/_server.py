"""The parent of an experiment's trials: `python -m undeterred.launch._server FD TMP MODULE...`.

It imports the slow modules once and forks each trial from itself. It touches no GPU, thread pool,
database or user code, so a copy of it is as good as a new process. When its supervisor goes, for
whatever reason, it kills the trials.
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
import weakref

from undeterred.launch import _child, strays
from undeterred.launch._protocol import Channel, Exited, Kill, Start, Started
from undeterred.store.link import SPEC_VARIABLE
from undeterred.store.processes.liveness import Process


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._children: dict[int, Start] = {}
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)

    def serve(self) -> Start | None:
        """Return None once the supervisor has gone. In a forked child, return its request."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                ready = select.select([self._channel.fileno(), self._woken], [], [])[0]
                if self._woken in ready:
                    os.read(self._woken, 4096)
                    self._reap()
                if self._channel.fileno() in ready:
                    request, fds = self._channel.receive()
                    if isinstance(request, Kill):
                        self._kill_job(request.job)
                    elif self._fork(request, fds) == 0:
                        return request  # type: ignore[no-any-return]
        for pid, start in self._children.items():
            _kill(pid)
            strays.kill_descendants(start.environment[SPEC_VARIABLE])
        return None

    def _fork(self, request: Start, fds: list[int]) -> int:
        pid = os.fork()
        if pid == 0:
            os.setsid()
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._channel.close()
            os.dup2(fds[0], 1)
            os.dup2(fds[1], 2)
            fds += [self._woken, self._wake]
        for fd in fds:
            os.close(fd)
        if pid:
            self._children[pid] = request
            self._channel.send(Started(request.job, Process.of(pid)))
        return pid

    def _kill_job(self, job: int) -> None:
        for pid, start in self._children.items():
            if start.job == job:
                _kill(pid)

    def _reap(self) -> None:
        while self._children:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return
            if start := self._children.pop(pid, None):
                strays.kill_group(pid)  # Such as its loader workers.
                # Looking for these is too slow to do after each warm trial that ended well.
                is_last = all(other.job != start.job for other in self._children.values())
                if is_last and (status or not start.warm):
                    strays.kill_descendants(start.environment[SPEC_VARIABLE])
                self._channel.send(Exited(start.job, start.rank, os.waitstatus_to_exitcode(status)))


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # It may not have made its group yet.
    strays.kill_group(pid)


def main(argv: list[str]) -> None:
    fd, scratch, *modules = argv
    gc.disable()  # Importing makes many objects and little garbage.
    for name in modules:
        # A trial that needs a broken module reports that itself, with a traceback.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    # PyTorch registers hundreds that only free memory, and each child would run them as it exits.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    # Or each child's first collection would touch, and so copy, every page.
    gc.freeze()
    gc.enable()
    request = _Server(Channel(socket.socket(fileno=int(fd)))).serve()
    if request is not None:
        _child.become(request)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Tearing PyTorch down takes half a second, and there is nothing to save.


if __name__ == "__main__":
    main(sys.argv[1:])
