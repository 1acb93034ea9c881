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

TIMEOUT_SECONDS = 600

_is_retrying = contextvars.ContextVar("is_retrying", default=False)


@contextlib.contextmanager
def retrying() -> Iterator[None]:
    """Make every catalog retry outages, except in a daemon thread, which would hold up forks."""
    token = _is_retrying.set(not threading.current_thread().daemon)
    try:
        yield
    finally:
        _is_retrying.reset(token)


def is_retrying() -> bool:
    return _is_retrying.get()


def repeat(call: Callable[[], _Result], keep_waiting: Callable[[], bool]) -> _Result:
    """Retry a call through an outage, and raise its last error once `keep_waiting` says no."""
    return retry(
        call,
        CatalogUnreachable,
        should_retry=lambda _: keep_waiting(),
        on_first_retry=lambda error: logger.warning("%s Waiting for it to come back.", error),
    )
