"""Renew a script's lease from a thread that does nothing else, so that nothing can hold it up."""

import contextlib
import threading
from collections.abc import Callable

from undeterred.errors import UndeterredError
from undeterred.system.threads import Background

LEASE_SECONDS = 60
BEAT_SECONDS = LEASE_SECONDS / 4

_beating: dict[str, tuple[threading.Event, Callable[[], object]]] = {}


def start(attempt_uuid: str, renew: Callable[[], object]) -> None:
    stopped = threading.Event()
    _beating[attempt_uuid] = stopped, renew

    def beat() -> None:
        while not stopped.wait(BEAT_SECONDS):
            with contextlib.suppress(UndeterredError):  # A later beat makes up for it.
                renew()

    with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
        Background("heartbeat", beat).start()


def renewal(attempt_uuid: str) -> Callable[[], object] | None:
    """Return the call that an attempt's heartbeat makes, to `start` it again after `stop`."""
    return _beating[attempt_uuid][1] if attempt_uuid in _beating else None


def stop(attempt_uuid: str) -> None:
    if beating := _beating.pop(attempt_uuid, None):
        beating[0].set()
