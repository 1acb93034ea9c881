"""Wait for a catalog that cannot be reached."""

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from undeterred.errors import CatalogUnreachable
from undeterred.system import interrupts

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

PATIENCE_SECONDS = 600
_RETRY_SECONDS = 0.5

_is_patient = contextvars.ContextVar("is_patient", default=False)


@contextlib.contextmanager
def patience() -> Iterator[None]:
    """Within it any catalog is patient, but not for a daemon thread, which holds up forks."""
    token = _is_patient.set(not threading.current_thread().daemon)
    try:
        yield
    finally:
        _is_patient.reset(token)


def is_patient() -> bool:
    return _is_patient.get()


def repeat(call: Callable[[], _Result], keep_waiting: Callable[[], bool]) -> _Result:
    """Raise the last failure once `keep_waiting` says no."""
    has_warned = False
    while True:
        try:
            return call()
        except CatalogUnreachable as error:
            if not keep_waiting():
                raise
            if not has_warned:
                has_warned = True
                logger.warning("%s Waiting for it to come back.", error)
        with interrupts.allowed():
            time.sleep(_RETRY_SECONDS)
