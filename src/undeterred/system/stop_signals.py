"""Leave a note when SIGTERM or SIGHUP ends a script, for whoever settles its attempts.

A Python handler waits for a running C call, which may never return. `faulthandler` needs no
interpreter: it writes the stack to a file, and passes the signal on. So the process dies at once,
and `signal.getsignal` shows what the script has set.
"""

import contextlib
import ctypes
import os
import signal
from faulthandler import register, unregister  # The module's own are patched to call us.
from pathlib import Path

SIGNALS = (signal.SIGTERM, signal.SIGHUP)

# Unlike `signal`, these see the handlers of C libraries too, and work in any thread.
_address_of_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def note_path(root: Path, attempt: str, number: signal.Signals) -> Path:
    return root / "signals" / f"{attempt}.{number.name}"


def cause(root: Path, attempt: str) -> str | None:
    """Say which signal stopped an attempt's script, if one did."""
    for number in SIGNALS:
        with contextlib.suppress(OSError):
            if note_path(root, attempt, number).stat().st_size:
                return f"Stopped by {number.name}."
    return None


def remove_notes(root: Path, attempt: str) -> None:
    for number in SIGNALS:
        with contextlib.suppress(OSError):
            note_path(root, attempt, number).unlink()


class Trap:
    """Records the arrival of one signal in a file, to which each attempt has a hard link."""

    def __init__(self, number: signal.Signals) -> None:
        self.number = number
        self._file: int | None = None
        self._paths: list[Path] = []
        self._handler: int | None = None

    @property
    def is_armed(self) -> bool:
        return self._handler is not None

    def add(self, root: Path, attempt: str) -> None:
        """Link an attempt to the note. A failure is ignored: the attempt then only seems lost."""
        path = note_path(root, attempt, self.number)
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            if self._paths:
                path.hardlink_to(self._paths[-1])
            else:
                self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            self._paths.append(path)
        self.arm()

    def discard(self, root: Path, attempt: str) -> None:
        if (path := note_path(root, attempt, self.number)) in self._paths:
            self._paths.remove(path)
        if not self._paths:
            self.close()

    def arm(self) -> None:
        """Start recording the signal, unless the script handles or ignores it itself."""
        # Lightning's handler ends the script with status 0, though its work is not done.
        is_lightnings = type(signal.getsignal(self.number)).__name__ == "_HandlersCompose"
        is_fatal = is_lightnings or _address_of_handler(self.number) is None
        if self._file is not None and is_fatal and not self.is_armed:
            # Other threads may be running, and their stacks changing.
            register(self.number, self._file, all_threads=False, chain=True)
            self._handler = _address_of_handler(self.number)

    def disarm(self) -> None:
        ours, self._handler = self._handler, None
        if ours is not None:
            current = _address_of_handler(self.number)
            unregister(self.number)
            if current != ours:
                _set_handler(self.number, current)

    def close(self) -> None:
        self.disarm()
        file, self._file, self._paths = self._file, None, []
        if file is not None:
            os.close(file)
