"""Find out, from an `atexit` handler, what is ending the process."""

import dis
import sys
import threading
import traceback
from types import FrameType
from typing import NoReturn

# The main thread's latest call of `sys.exit`, and the outermost frame that it had to unwind.
_last_exit: tuple[SystemExit, FrameType] | None = None
_real_exit = sys.exit


def watch_sys_exit() -> None:
    """Python tells exit handlers nothing of a `SystemExit`, so it has to be seen being made."""
    global _real_exit
    if sys.exit is not _noting_exit:
        _real_exit, sys.exit = sys.exit, _noting_exit


def cause() -> BaseException | None:
    if hasattr(sys, "ps1"):  # A prompt carries on after an error, yet keeps it.
        return None
    if (uncaught := getattr(sys, "last_value", None)) is not None:
        return uncaught  # type: ignore[no-any-return]
    return _last_exit[0] if _last_exit and not _has_returned(_last_exit[1]) else None


def _noting_exit(status: str | int | None = None, /) -> NoReturn:
    global _last_exit
    if threading.current_thread() is threading.main_thread():
        *_, (outermost, _) = traceback.walk_stack(sys._getframe())
        _last_exit = (SystemExit(status), outermost)
    _real_exit(status)


def _has_returned(frame: FrameType) -> bool:
    """A script that caught its `SystemExit` went on to its last line."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
