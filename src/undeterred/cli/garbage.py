"""Fit the garbage collector to how long a command runs."""

import atexit
import gc


def collect_rarely() -> None:
    """Collect less often, as imports and short commands make many objects and little garbage."""
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)  # The last collection is slow, and would free only modules.


def collect_as_usual() -> None:
    """Restore the usual threshold, for a command that may run for weeks."""
    gc.freeze()
    gc.set_threshold(700)
