"""Copy the lines written to `sys.stdout` and `sys.stderr` into the run's log."""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from undeterred.journal import records
from undeterred.tracking.lines import CURSOR_CODE, LONGEST_LINE, Screen
from undeterred.tracking.patching import Guard, patched
from undeterred.tracking.recorder import Recorder

_REDRAWING = {("tqdm.std", "moveto"), ("rich.live", "refresh")}
_DEEPEST_CALLER = 24


@contextlib.contextmanager
def watching(recorder: Recorder) -> Iterator[None]:
    """Record both streams. They stay the same objects, so whoever holds one is recorded too."""
    guard, log = Guard("console"), _Log(recorder)
    with contextlib.ExitStack() as stack:
        for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            if stream is not None and (name == "stdout" or stream is not sys.stdout):
                around = guard.after(functools.partial(log.take, name))
                with guard:
                    stack.enter_context(patched(stream, "write", around))
        try:
            yield
        finally:
            with guard:
                log.finish()


class _Log:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._streams: dict[tuple[int, str], _Stream] = {}  # By process, so a fork starts afresh.

    def take(self, stream: str, _written: object, text: str | bytes) -> None:
        if (key := (os.getpid(), stream)) not in self._streams:
            self._streams.setdefault(key, _Stream())
        output = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
        self._keep(stream, self._streams[key].write(output.decode(errors="replace")))

    def finish(self) -> None:
        for (pid, name), stream in list(self._streams.items()):
            if pid == os.getpid():
                self._keep(name, stream.finish())

    def _keep(self, stream: str, finished: list[str]) -> None:
        if finished:
            self._recorder.append(records.LogLines(time.time(), 0, stream, finished))


class _Stream:
    """One stream of one process. Its threads draw on one screen, but never mix their lines."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._screens = [Screen()]  # Taken out while in use, as a signal handler may print.
        self._unfinished: dict[int, str] = {}
        self._drawer: int | None = None

    def write(self, text: str) -> list[str]:
        thread, has_newline = threading.get_ident(), "\n" in text
        draws = CURSOR_CODE.search(text) is not None
        text = self._unfinished.pop(thread, "") + text
        if not draws and len(text) <= LONGEST_LINE:  # `print` writes a line in pieces.
            end = text.rfind("\n") + 1 if has_newline else 0
            if text[end:]:
                self._unfinished[thread] = text[end:]
            if not (text := text[:end]):
                return []
            if self._drawer not in (None, thread) and text.strip() and "\x1b" not in text:
                return text.split("\n")[:-1]  # It does not continue another thread's bar.
        with self._lock:
            screen = self._screens.pop() if self._screens else Screen()
            lines = screen.write(text)
            if has_newline and not (screen.may_be_drawing() and _is_redrawing()):
                lines += screen.settle()
            self._screens = [screen]
            self._drawer = thread if draws else self._drawer
        return lines

    def finish(self) -> list[str]:
        with self._lock:
            screen = self._screens.pop() if self._screens else Screen()
            lines = screen.write(self._unfinished.pop(self._drawer or 0, "")) + screen.finish()
        return [*lines, *self._unfinished.values()]


def _is_redrawing() -> bool:
    """Whether the new line being written is part of a frame, which only its writer can tell.

    Waiting to see what follows would cost a finished line if the process were killed.
    """
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), _DEEPEST_CALLER)
    return any((f.f_globals.get("__name__"), f.f_code.co_name) in _REDRAWING for f, _ in callers)
