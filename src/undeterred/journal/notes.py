"""Small notes that a managed trial's processes leave for the node that runs them.

They are files in a private folder that goes with the attempt, so one may hold a secret. They need
no supervisor to be listening, and outlast the process that wrote them.
"""

import contextlib
import json
import os
from collections.abc import Collection
from pathlib import Path

from undeterred.system.disk import atomic_write

FOLDER_VARIABLE = "UNDETERRED_NOTES"

# The trial has asked whether it should stop.
ASKS = "asks"
# It has been told to stop, so its exit is not the end of its work.
ACKNOWLEDGED = "acknowledged"
# It has closed its run, and is probably about to exit.
CLOSED = "closed"
# Followed by when a script opened the run, a dot and the script's name. It stays empty until that
# script exits, and then ends in the byte of its status.
EXIT = "exit-"
# How the names of those that hold a `harness._webhooks.Subscription` begin.
WEBHOOK = "webhook-"
# A line of JSON for each batch of secrets. Its dot keeps it from being passed on with the notes.
_SECRETS = ".secrets"


def leave(name: str, content: bytes = b"") -> None:
    """Leave a note, whole or not at all. Outside a managed trial this does nothing."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        # A daemon may have outlived its attempt, and with it the folder.
        with contextlib.suppress(FileNotFoundError), atomic_write(Path(folder, name)) as partial:
            partial.write_bytes(content)


def read(folder: Path, known: Collection[str] = ()) -> dict[str, bytes]:
    """Return the notes in a folder by name, except the `known` ones."""
    try:
        names = sorted(path.name for path in folder.iterdir())
    except FileNotFoundError:
        return {}
    return {n: (folder / n).read_bytes() for n in names if n[0] != "." and n not in known}


def leave_secrets(secrets: Collection[str]) -> None:
    """Tell the node what to hide in this trial's output. Outside a trial this does nothing."""
    if secrets and (folder := os.environ.get(FOLDER_VARIABLE)):
        with contextlib.suppress(OSError), Path(folder, _SECRETS).open("ab", buffering=0) as file:
            file.write(f"{json.dumps(list(secrets))}\n".encode())


def secrets(folder: Path) -> list[str]:
    """Return the secrets that a trial has left so far."""
    with contextlib.suppress(FileNotFoundError, ValueError):  # A full disk may have torn a line.
        whole_lines = (folder / _SECRETS).read_bytes().split(b"\n")[:-1]
        return [secret for line in whole_lines for secret in json.loads(line)]
    return []
