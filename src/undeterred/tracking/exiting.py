"""Find out what is ending a script that left its run open."""

import atexit
import contextlib
import ctypes
import dis
import functools
import os
import shlex
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

from undeterred._programs import command_for
from undeterred.errors import StorageError
from undeterred.store import notes
from undeterred.store.home import Home
from undeterred.store.intake.records import Ended, Outcome
from undeterred.store.link import AttemptSpec, open_link

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
# For delivering a stopped run: whoever sent the signal will soon send a harsher one.
_LAST_DELIVERY_SECONDS = 5
_libc = ctypes.CDLL(None)
# Python tells exit handlers nothing of a `SystemExit`. glibc tells its own the exit status;
# elsewhere the exception has to be seen being made.
_LIBC_GIVES_STATUS = hasattr(_libc, "on_exit")

_open_scripts: dict[str, AttemptSpec] = {}
_last_exit: SystemExit | None = None
_real_exit = sys.exit


class UnknownExit(SystemExit):
    """A `SystemExit` whose status is not known yet: see `finish_by_exit_status`."""


@contextlib.contextmanager
def watching(spec: AttemptSpec, close: Callable[[BaseException | None], object]) -> Iterator[None]:
    """If the process exits meanwhile, call `close` with the cause. Note a signal that kills it."""
    main_thread = sys._current_frames()[threading.main_thread().ident or 0]
    frames = [frame for frame, _ in traceback.walk_stack(main_thread)]
    worker = next(filter(_is_multiprocessing_worker, frames), None)
    outermost = frames[-1]
    del frames, main_thread  # They would keep the locals of every caller alive.

    def at_exit() -> None:
        cause = _worker_cause(worker) if worker else _cause(outermost)
        with contextlib.suppress(KeyboardInterrupt):  # It only ends the wait for a server.
            close(cause)
        if isinstance(cause, KeyboardInterrupt):
            # Python dies of SIGINT, which stops a shell's loop, only if the last text that it
            # evaluated ended in this error. Libraries evaluate text as they are used.
            with contextlib.suppress(KeyboardInterrupt):
                exec("raise KeyboardInterrupt")

    with contextlib.ExitStack() as undoing:
        if worker:  # A forked one leaves by `os._exit`, past `atexit`.
            from multiprocessing.util import Finalize

            undoing.callback(Finalize(None, at_exit, exitpriority=0).cancel)
        else:
            atexit.register(at_exit)
            undoing.callback(atexit.unregister, at_exit)
        if spec.managed:
            undoing.callback(notes.leave, notes.CLOSED)
            if _LIBC_GIVES_STATUS and not worker:
                _note_exit_status()
        else:
            _open_scripts[spec.uuid] = spec
            _install_hooks()
            undoing.callback(_forget, spec)
        yield


def was_printed(error: BaseException | None) -> bool:
    """Whether Python has shown the error already, or will show no traceback for it."""
    return isinstance(error, SystemExit) or error is getattr(sys, "last_value", None)


def finish_by_exit_status(spec: AttemptSpec) -> None:
    """Leave the last word to a small process, which this one waits for as it exits.

    No Python runs by the time that the status is known. But `on_exit` calls a function with the
    status and a pointer, which is just what `fputc` takes.
    """
    command = command_for(f"{__package__}._last_word", spec.home, spec.uuid, spec.server or "")
    if spec.server:
        from undeterred.store.remote import scripts

        scripts.hand_over(Home(Path(spec.home), spec.server), spec.uuid)
    _libc.popen.restype = ctypes.c_void_p
    pipe = ctypes.c_void_p(_libc.popen(os.fsencode(shlex.join(command)), b"we"))
    if pipe:
        _libc["__cxa_atexit"](_libc.pclose, pipe, None)  # Handlers run last first.
        _libc.on_exit(_libc.fputc, pipe)


@functools.cache
def _note_exit_status() -> None:
    """A shell hides the status of `python train.py | tee log`, or of any command but its last."""
    if folder := os.environ.get(notes.FOLDER_VARIABLE):
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "python")
        name = script.parent.name if script.stem == "__main__" else script.stem
        note = Path(folder, f"{notes.EXIT}{time.monotonic_ns():020}.{name}")
        _libc.fopen.restype = ctypes.c_void_p
        if file := ctypes.c_void_p(_libc.fopen(os.fsencode(note), b"ae")):
            _libc.on_exit(_libc.fputc, file)


def _cause(outermost: FrameType) -> BaseException | None:
    # A prompt carries on after an error, yet keeps it.
    if hasattr(sys, "ps1") or _has_returned(outermost):
        return None
    uncaught: BaseException | None = getattr(sys, "last_value", None)
    if uncaught is not None:
        return uncaught
    return UnknownExit() if _LIBC_GIVES_STATUS else _last_exit


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _is_multiprocessing_worker(frame: FrameType) -> bool:
    where = frame.f_globals.get("__name__"), frame.f_code.co_name
    return where == ("multiprocessing.process", "_bootstrap")


def _worker_cause(bootstrap: FrameType) -> BaseException:
    """Newer Pythons have dealt with a worker's exception by now, and kept only its status."""
    return sys.exc_info()[1] or SystemExit(bootstrap.f_locals.get("exitcode"))


def _install_hooks() -> None:
    global _real_exit
    if not _LIBC_GIVES_STATUS and sys.exit is not _noting_exit:
        _real_exit, sys.exit = sys.exit, _noting_exit
    _swap_handlers(signal.SIG_DFL, _on_signal)


def _forget(spec: AttemptSpec) -> None:
    _open_scripts.pop(spec.uuid, None)
    if not _open_scripts:
        _swap_handlers(_on_signal, signal.SIG_DFL)


def _forget_parents_scripts() -> None:
    for spec in list(_open_scripts.values()):
        _forget(spec)


os.register_at_fork(after_in_child=_forget_parents_scripts)


def _swap_handlers(old: object, new: "signal._HANDLER") -> None:
    """A script's own handlers are left alone."""
    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _on_signal(number: int, _: FrameType | None) -> None:
    stopped = Ended(time.time(), Outcome.KILLED, f"Stopped by {signal.Signals(number).name}.")
    for spec in list(_open_scripts.values()):
        with contextlib.suppress(StorageError), contextlib.closing(open_link(spec)) as link:
            link.append(stopped)
    # A later handler that calls this one, as Lightning's does, decides what happens next.
    if signal.getsignal(number) is _on_signal:
        signal.signal(number, signal.SIG_DFL)
        try:
            for spec in list(_open_scripts.values()):
                _deliver_if_remote(spec)
        finally:
            signal.raise_signal(number)


def _deliver_if_remote(spec: AttemptSpec) -> None:
    if spec.server:
        from undeterred.store.remote import scripts

        spool = Home(Path(spec.home), spec.server)
        scripts.end(spool, spec.uuid, Outcome.KILLED, None, _LAST_DELIVERY_SECONDS)


def _noting_exit(status: str | int | None = None, /) -> NoReturn:
    global _last_exit
    if threading.current_thread() is threading.main_thread():
        _last_exit = SystemExit(status)
    _real_exit(status)
