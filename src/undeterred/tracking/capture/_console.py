"""Copy the lines written to `sys.stdout` and `sys.stderr` into the run's log."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from undeterred._masking import Masker
from undeterred.store.intake import records
from undeterred.tracking import lines
from undeterred.tracking.capture._patching import Guard, patched

if TYPE_CHECKING:
    from undeterred.tracking._run import Run


@contextlib.contextmanager
def watching(run: "Run", masker: Masker) -> Iterator[None]:
    """The streams stay the same objects, so whoever holds one already is heard too."""
    guard, log = Guard("console"), _Log(run, masker)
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
    def __init__(self, run: "Run", masker: Masker) -> None:
        self._run = run
        self._masker = masker
        # By process, thread and stream: writers never mix their lines, and need no lock that a
        # fork or a signal could catch held.
        self._unfinished: dict[tuple[int, int, str], bytes] = {}

    def take(self, stream: str, _written: object, text: str) -> None:
        writer = (os.getpid(), threading.get_ident(), stream)
        output = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
        finished, rest = lines.split(self._unfinished.pop(writer, b"") + output)
        if rest:
            self._unfinished[writer] = rest
        if finished:
            self._keep(stream, finished)

    def finish(self) -> None:
        for (pid, _, stream), rest in list(self._unfinished.items()):
            if pid == os.getpid():
                self._keep(stream, [lines.as_shown(rest)])

    def _keep(self, stream: str, finished: list[str]) -> None:
        masked = [self._masker.text(line) for line in finished]
        self._run._append(records.LogLines(time.time(), 0, stream, masked))
