"""End a process that Undeterred started, together with all that it started in turn."""

import contextlib
import os
import signal

import psutil

from undeterred.store.link import SPEC_VARIABLE


def signal_group(leader: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def kill_descendants(spec_path: str) -> None:
    """Launchers such as torchrun put their workers in sessions of their own, out of the group.

    They still carry their attempt's variable, which no other process has.
    """
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(SPEC_VARIABLE) == spec_path:
                process.kill()
