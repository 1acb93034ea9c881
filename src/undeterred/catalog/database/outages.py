"""Wait for a catalog that cannot be reached."""

import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from undeterred.errors import CatalogUnreachable
from undeterred.system.retry import retry

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

PATIENCE_SECONDS = 600

_is_patient = contextvars.ContextVar("retries_outages", default=False)


@contextlib.contextmanager
def patience() -> Iterator[None]:
    """Within it any catalog is patient, but not for a daemon thread, which holds up forks."""
    token = _is_patient.set(not threading.current_thread().daemon)
    try:
        yield
    finally:
        _is_patient.reset(token)


def retries_outages() -> bool:
    return _is_patient.get()


def repeat(call: Callable[[], _Result], keep_waiting: Callable[[], bool]) -> _Result:
    """Retry a call through an outage, and raise its last error once `keep_waiting` says no."""
    return retry(
        call,
        CatalogUnreachable,
        should_retry=lambda _: keep_waiting(),
        on_first_retry=lambda error: logger.warning("%s Waiting for it to come back.", error),
    )
