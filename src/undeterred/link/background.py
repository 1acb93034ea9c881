"""Ingest a script's journal while it runs, in a process of its own.

A thread would hold the interpreter's lock, and training would stall for it.
"""

import contextlib
import subprocess
from pathlib import Path

from undeterred.errors import StorageError
from undeterred.journal import files
from undeterred.system import processes
from undeterred.system.home import Home
from undeterred.system.processes import command_for
from undeterred.system.threads import Background

# Less would not be worth a process's start.
EVERY_BYTES = files.ROTATE_BYTES
_MANY_FILES = 500


class BackgroundIngestion:
    """Starts an ingesting process as journal files fill. What that misses stays in the journal."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._pid = processes.own_pid
        self._unseen_bytes = 0
        self._waiter: Background | None = None

    def note_full_file(self, size: int) -> None:
        """Count a full file, and ingest if enough wait. A forked child leaves it to its parent."""
        self._unseen_bytes += size
        is_busy = self._waiter is not None and self._waiter.is_alive()
        if processes.own_pid == self._pid and self._unseen_bytes >= EVERY_BYTES and not is_busy:
            with contextlib.suppress(RuntimeError):  # No thread starts once Python is exiting.
                waiter = Background("ingestion", self._keep_up)
                waiter.start()
                self._waiter = waiter

    def wait(self) -> None:
        self._unseen_bytes = 0
        if self._waiter and processes.own_pid == self._pid:
            self._waiter.join()

    def _keep_up(self) -> None:
        while self._unseen_bytes >= EVERY_BYTES:
            self._unseen_bytes = 0
            _ingest(self._home)


def ingest_if_crowded(home: Home, attempt: str) -> None:
    """Ingest if there are many small files, as a pool with a process for each task leaves."""
    if len(files.JournalFile.all_in(home.journals, attempt)) > _MANY_FILES:
        _ingest(home)


def _ingest(home: Home) -> None:
    with contextlib.suppress(OSError):
        subprocess.run(
            command_for(__name__, str(home.root)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-Z must not stop it while it holds the catalog.
            check=False,
        )


def main(root: str) -> None:
    from undeterred.catalog.store import Store

    with contextlib.suppress(StorageError):
        Store(Home(Path(root))).ingester.ingest()
