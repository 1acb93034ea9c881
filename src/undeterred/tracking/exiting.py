"""Find out what is ending a script that left its run open."""

import atexit
import contextlib
import ctypes
import dis
import faulthandler
import functools
import inspect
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
from typing import Any, NoReturn

from undeterred.errors import StorageError
from undeterred.journal import notes
from undeterred.journal.records import Ended, Outcome
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import open_link
from undeterred.system import stop_signals
from undeterred.system.home import Home
from undeterred.system.processes import command_for
from undeterred.system.stop_signals import Trap
from undeterred.tracking.patching import patched

_OUTERMOST = ("<module>", "_run_module_as_main")
_SETTERS = ((signal, "signal"), (faulthandler, "register"), (faulthandler, "unregister"))
_libc = ctypes.CDLL(None)
# Python tells exit handlers nothing of a `SystemExit`. glibc tells its own the exit status;
# elsewhere the exception has to be seen being made.
_LIBC_GIVES_STATUS = hasattr(_libc, "on_exit")

_traps: dict[object, Trap] = {number: Trap(number) for number in stop_signals.SIGNALS}
_trapping = threading.RLock()
_forking = threading.local()
# What a forked child lets go of, since its parent's runs do not end with it.
_open_scripts: set[contextlib.ExitStack] = set()
_last_exit: SystemExit | None = None
_real_exit = sys.exit


class UnknownExit(SystemExit):
    """A `SystemExit` whose status is not known yet: see `finish_by_exit_status`."""


@contextlib.contextmanager
def watching(spec: AttemptSpec, close: Callable[[BaseException | None], object]) -> Iterator[None]:
    """If the process exits meanwhile, call `close` with the cause. Note a signal that kills it."""
    # gevent gives a thread its greenlet's id, and each greenlet a stack of its own.
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    frames = [frame for frame, _ in traceback.walk_stack(innermost or inspect.currentframe())]
    worker = next(filter(_is_multiprocessing_worker, frames), None)
    outermost = frames[-1] if frames[-1].f_code.co_name in _OUTERMOST else None
    del frames, innermost  # They would keep the locals of every caller alive.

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
            _watch_sys_exit()
            undoing.enter_context(_noting_stop_signals(spec))
        yield


def was_printed(error: BaseException | None) -> bool:
    """Whether Python has shown the error already, or will show no traceback for it."""
    return isinstance(error, SystemExit) or error is getattr(sys, "last_value", None)


def finish_by_exit_status(spec: AttemptSpec) -> None:
    """Have `exit_reporter` end the attempt, in a process that this one waits for as it exits.

    No Python runs by the time that the status is known. But `on_exit` calls a function with the
    status and a pointer, which is just what `fputc` takes.
    """
    command = command_for(f"{__package__}.exit_reporter", spec.home, spec.uuid, spec.server or "")
    if spec.server:
        from undeterred.link.http import scripts

        scripts.hand_over(Home(Path(spec.home), spec.server), spec.uuid)
    _libc.popen.restype = ctypes.c_void_p
    pipe = ctypes.c_void_p(_libc.popen(os.fsencode(shlex.join(command)), b"we"))
    if pipe:
        _libc["__cxa_atexit"](_libc.pclose, pipe, None)  # Handlers run last first.
        _libc.on_exit(_libc.fputc, pipe)


@functools.cache
def _note_exit_status() -> None:
    """Leave the exit status in a note, as a shell hides that of `python train.py | tee log`."""
    if folder := os.environ.get(notes.FOLDER_VARIABLE):
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "python")
        name = script.parent.name if script.stem == "__main__" else script.stem
        note = Path(folder, f"{notes.EXIT}{time.monotonic_ns():020}.{name}")
        _libc.fopen.restype = ctypes.c_void_p
        if file := ctypes.c_void_p(_libc.fopen(os.fsencode(note), b"ae")):
            _libc.on_exit(_libc.fputc, file)


def _cause(outermost: FrameType | None) -> BaseException | None:
    # A prompt carries on after an error, yet keeps it.
    if hasattr(sys, "ps1") or (outermost and _has_returned(outermost)):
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
    """What ends a worker. Newer Pythons have kept only the status of its exception by now."""
    return sys.exc_info()[1] or SystemExit(bootstrap.f_locals.get("exitcode"))


@contextlib.contextmanager
def _noting_stop_signals(spec: AttemptSpec) -> Iterator[None]:
    root, pid = Path(spec.home), os.getpid()
    with contextlib.ExitStack() as undoing:
        with _trapping:
            for trap in _traps.values():
                trap.add(root, spec.uuid)
        undoing.callback(_release_traps, root, spec.uuid)
        for setter in _SETTERS:
            undoing.enter_context(patched(*setter, _around_signal))
        if spec.server:
            from undeterred.link.http import scripts

            undoing.enter_context(scripts.delivering_if_stopped(Home(root, spec.server), spec.uuid))
        _open_scripts.add(undoing)
        yield
        _open_scripts.discard(undoing)
        if os.getpid() == pid:
            stop = stop_signals.cause(root, spec.uuid)
            undoing.close()
            stop_signals.remove_notes(root, spec.uuid)
            if stop:  # The process has outlived the signal.
                with contextlib.suppress(StorageError), contextlib.closing(open_link(spec)) as link:
                    link.append(Ended(time.time(), Outcome.KILLED, stop))


def _release_traps(root: Path, attempt: str) -> None:
    with _trapping:
        for trap in _traps.values():
            trap.discard(root, attempt)


def _around_signal(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Let a script's own handler take the trap's place, until it puts the default back."""
    number = args[0] if args else kwargs.get("signalnum", kwargs.get("signum"))
    if (trap := _traps.get(number)) is None:
        return call(*args, **kwargs)
    with _trapping:
        trap.disarm()
        try:
            return call(*args, **kwargs)
        finally:
            trap.arm()


def _hold_signals() -> None:
    """Block stop signals over a fork, as a pool may kill a child that has its parent's traps."""
    armed = {trap.number for trap in _traps.values() if trap.is_armed}
    _forking.held = armed - signal.pthread_sigmask(signal.SIG_BLOCK, ())
    signal.pthread_sigmask(signal.SIG_BLOCK, _forking.held)


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(_forking).pop("held", ()))


def _forget_parents_scripts() -> None:
    global _trapping
    _trapping = threading.RLock()
    for trap in _traps.values():
        trap.close()
    _release_signals()
    while _open_scripts:
        _open_scripts.pop().close()


os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_forget_parents_scripts
)


def _watch_sys_exit() -> None:
    global _real_exit
    if not _LIBC_GIVES_STATUS and sys.exit is not _noting_exit:
        _real_exit, sys.exit = sys.exit, _noting_exit


def _noting_exit(status: str | int | None = None, /) -> NoReturn:
    global _last_exit
    if threading.current_thread() is threading.main_thread():
        _last_exit = SystemExit(status)
    _real_exit(status)
