"""Renew a script's lease from a thread that does nothing else, so that nothing can hold it up."""

import contextlib
import threading
from collections.abc import Callable

from undeterred.errors import UndeterredError

LEASE_SECONDS = 60
BEAT_SECONDS = LEASE_SECONDS / 4

_stops: dict[str, threading.Event] = {}


def start(attempt_uuid: str, renew: Callable[[], object]) -> None:
    stopped = _stops[attempt_uuid] = threading.Event()

    def beat() -> None:
        while not stopped.wait(BEAT_SECONDS):
            with contextlib.suppress(UndeterredError):  # A later beat makes up for it.
                renew()

    with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
        threading.Thread(target=beat, name="undeterred-heartbeat", daemon=True).start()


def stop(attempt_uuid: str) -> None:
    if stopped := _stops.pop(attempt_uuid, None):
        stopped.set()
