"""Fit the garbage collector to how long a command runs."""

import atexit
import gc


def collect_rarely() -> None:
    """Imports make many objects and little garbage, and so does the rest of a short command."""
    gc.set_threshold(300_000)
    atexit.register(gc.freeze)  # The last collection is slow, and would free only modules.


def collect_as_usual() -> None:
    """For a command that may run for weeks, where garbage must not be left to pile up."""
    gc.freeze()
    gc.set_threshold(700)
