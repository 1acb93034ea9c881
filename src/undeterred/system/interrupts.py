"""Put off Ctrl-C for a moment, where it would leave the catalog locked or a run half made."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Defer Ctrl-C until the block ends. A second one, or a script's own handler, never waits."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    note = _Note()
    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is note:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if note.was_interrupted:
            raise KeyboardInterrupt


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """Let the first Ctrl-C interrupt this block, even inside `deferred`."""
    note = signal.getsignal(signal.SIGINT)
    if not isinstance(note, _Note) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, note)


class _Note:
    was_interrupted = False

    def __call__(self, _number: int, _frame: FrameType | None) -> None:
        self.was_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
