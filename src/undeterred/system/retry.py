"""Wait out a failure of a node's server, or of that server's catalog or disk."""

import time
from collections.abc import Callable
from typing import TypeVar

from undeterred.errors import StorageError

SECONDS = 300.0
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5.0

_Result = TypeVar("_Result")


def retry(action: Callable[[], _Result]) -> _Result:
    """Time counts from the first failure, so that a long transfer does not use it up."""
    deadline, pause = None, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return action()
        except StorageError:
            deadline = deadline or time.monotonic() + SECONDS
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
