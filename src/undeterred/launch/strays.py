"""End a process that Undeterred started, together with all that it started in turn."""

import contextlib
import os
import signal

import psutil

from undeterred.store.link import SPEC_VARIABLE


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_descendants(spec_path: str) -> None:
    """Launchers such as torchrun put their workers in sessions of their own, out of the group.

    They still carry their attempt's variable, which no other process has.
    """
    for process in marked(SPEC_VARIABLE, spec_path):
        with contextlib.suppress(psutil.Error):
            process.kill()


def marked(variable: str, value: str) -> list[psutil.Process]:
    """The processes that were started with this variable."""
    found = psutil.process_iter(["environ"])
    return [process for process in found if (process.info["environ"] or {}).get(variable) == value]
