"""A program: end a script's attempt by the exit status that arrives, as one byte, on stdin."""

import sys
from pathlib import Path

from undeterred.errors import StorageError
from undeterred.journal.records import Outcome
from undeterred.link.base import end_script
from undeterred.system.home import Home


def main(home: str, attempt_uuid: str, server: str = "") -> None:
    # Without a status the script was killed, and whoever opens the store next will see that.
    if status := sys.stdin.buffer.read(1):
        outcome = Outcome.FAILED if status[0] else Outcome.COMPLETED
        error = f"SystemExit: {status[0]}" if status[0] else None
        try:
            end_script(Home(Path(home), server or None), attempt_uuid, outcome, error)
        except KeyboardInterrupt:
            return  # It ended the wait for a server.
        except StorageError as failure:
            sys.exit(f"The end of the run was not recorded. {failure}")
