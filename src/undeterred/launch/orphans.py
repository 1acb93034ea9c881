"""End a process that Undeterred started, together with all that it started in turn."""

import contextlib
import os
import signal
from pathlib import Path

import psutil

from undeterred.journal.spec import SPEC_VARIABLE


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_descendants(spec_path: str) -> None:
    """Kill every process that has an attempt's variable.

    Launchers such as torchrun put their workers in sessions of their own, out of the group.
    """
    for process in marked(SPEC_VARIABLE, spec_path):
        with contextlib.suppress(psutil.Error):
            process.kill()


def terminate(pid: int) -> list[psutil.Process]:
    """Send SIGTERM to a process and, through shells and other wrappers, to its Python programs.

    Return those that had it. A Python program's own children are left to it: a launcher passes
    the signal on, and a script that saves as it leaves may still need its loader's workers.
    """
    signalled: list[psutil.Process] = []
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        children = [] if Path(process.exe()).name.startswith("python") else process.children()
        process.terminate()  # First, so that a shell does not go on to its next command.
        signalled = [process, *(below for child in children for below in terminate(child.pid))]
    return signalled


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def marked(variable: str, value: str) -> list[psutil.Process]:
    """The processes that were started with this variable."""
    found = psutil.process_iter(["environ"])
    return [process for process in found if (process.info["environ"] or {}).get(variable) == value]
