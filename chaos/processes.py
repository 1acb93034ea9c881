"""The only processes that are ever signalled: this one's descendants."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterable, Sequence

import psutil

from undeterred.system.processes import Process

_PR_SET_CHILD_SUBREAPER = 36
_ENDED = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
# A parent in `vfork` never stops while its child stands still.
_OBEYING_SECONDS = 10


def adopt_orphans() -> None:
    """So that what a killed process leaves behind is still a descendant."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def descendants(of: psutil.Process | None = None) -> list[psutil.Process]:
    """Those that are alive, each after its parent."""
    try:
        return [p for p in (of or psutil.Process()).children(recursive=True) if is_alive(p)]
    except psutil.NoSuchProcess:
        return []


def own_among(named: Iterable[Process | None]) -> list[psutil.Process]:
    """Of the processes that a catalog names."""
    pids = {process.pid for process in named if process and process.runs_here()}
    return [process for process in descendants() if process.pid in pids]


def is_alive(process: psutil.Process) -> bool:
    return _status(process) not in _ENDED


def kill(victims: Sequence[psutil.Process]) -> bool:
    """Return, once they are dead, whether any was there to be killed."""
    return bool(_signal(victims, signal.SIGKILL, _ENDED))


def freeze(victims: Sequence[psutil.Process]) -> bool:
    """Return whether all of them now stand still, and none has ended."""
    _signal(victims, signal.SIGSTOP, (*_ENDED, psutil.STATUS_STOPPED))
    return all(_status(victim) == psutil.STATUS_STOPPED for victim in victims)


def kill_all() -> None:
    while kill(descendants()):
        pass


def _signal(victims: Sequence[psutil.Process], number: int, until: Sequence[str]) -> int:
    hit = 0
    for victim in filter(is_alive, victims):
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil never signals a reused pid.
            victim.send_signal(number)
            hit += 1
    give_up = time.monotonic() + _OBEYING_SECONDS
    while any(_status(victim) not in until for victim in victims) and time.monotonic() < give_up:
        time.sleep(0.002)
    return hit


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
