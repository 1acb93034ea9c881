"""Repeat a call that failed for a reason that may pass."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

from undeterred.system import interrupts

_Result = TypeVar("_Result")
_Error = TypeVar("_Error", bound=Exception)


def retry(
    action: Callable[[], _Result],
    on: type[_Error],
    *,
    timeout: float = math.inf,
    pause: float = 0.5,
    max_pause: float | None = None,
    should_retry: Callable[[_Error], bool] = lambda _: True,
    on_first_retry: Callable[[_Error], None] = lambda _: None,
) -> _Result:
    """Call `action` until it succeeds, or raise its last error. Ctrl-C always ends a pause.

    Args:
        action: A call that is safe to repeat.
        on: The class of the errors to retry.
        timeout: Seconds from the first error, so that a long transfer does not use them up.
        pause: Seconds between tries.
        max_pause: If given, pauses are jittered, and double until they reach it.
        should_retry: Asked after each error, and ends the retries by returning False.
        on_first_retry: Called once before the first pause, usually to log a warning.
    """
    deadline = None
    while True:
        try:
            return action()
        except on as error:
            now, is_first = time.monotonic(), deadline is None
            deadline = now + timeout if deadline is None else deadline
            if now >= deadline or not should_retry(error):
                raise
            if is_first:
                on_first_retry(error)
        # A trial's own random state must not depend on an outage.
        jitter = random.SystemRandom().uniform(0.5, 1) if max_pause else 1
        with interrupts.allowed():
            time.sleep(min(pause * jitter, deadline - now))
        pause = min(2 * pause, max_pause or pause)
