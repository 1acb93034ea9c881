"""Tell a sequence of runs that a script never closes from runs that it keeps side by side.

A new run ends those of its thread that the script has left behind: see `_Member.is_left_for`.
The script has the last word, since a run that is written to again is opened again.
"""

import contextlib
import dis
import functools
import gc
import inspect
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from undeterred.errors import StorageError
from undeterred.journal import records
from undeterred.journal.jobs import Stage
from undeterred.link.base import Link
from undeterred.system import heartbeat
from undeterred.tracking.patching import patched
from undeterred.tracking.recorder import Recorder

_PACKAGE = __name__.partition(".")[0]
# These name all the input of a prompt, where a notebook has a name for each cell.
_PROMPTS = ("<stdin>", "<console>", "<string>")
_HYDRAS_JOB = ("hydra.core.utils", "run_job")
_POOLS_WORKER = ("multiprocessing.pool", "worker")
_PASSED_OVER = ("EXTENDED_ARG", "BEFORE_WITH", "SETUP_WITH")


class Origin:
    """Where the script is as it begins a run. It keeps no frame, nor what a frame holds."""

    def __init__(self) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        frames = [f for f in frames if _module_of(f).partition(".")[0] != _PACKAGE]
        self.thread = threading.current_thread()
        self.place = tuple(_places(frames))
        self.is_named = bool(self.place) and isinstance(self.place[0][1], str)
        self._cell = next((f.f_code for f in frames if f.f_code.co_name == "<module>"), None)
        self._earlier_error = id(getattr(sys, "last_value", None))  # It holds its frames.
        jobs = (f for f in frames if _function_of(f) == _HYDRAS_JOB)
        self._job: Any = next((f.f_locals.get("ret") for f in jobs), None)
        self.is_in_a_job = self._job is not None
        self.is_in_a_pools_task = self.thread is threading.main_thread() and any(
            _function_of(f) == _POOLS_WORKER and "task" in f.f_locals for f in frames
        )
        self.is_replaced = False

    def outcome(self, otherwise: BaseException | None = None) -> BaseException | None:
        """The error, if any, of the Hydra job or the notebook's cell that began the run.

        Both are caught, so the process's own end says nothing of them.
        """
        if self._job is not None and self._job.status.name != "UNKNOWN":
            has_failed = self._job.status.name == "FAILED"
            return self._job._return_value if has_failed else None  # noqa: SLF001
        error: BaseException | None = getattr(sys, "last_value", None)
        if error and id(error) != self._earlier_error and self._cell:
            file = self._cell.co_filename
            for frame, _ in traceback.walk_tb(error.__traceback__):
                code = frame.f_code
                is_cell = (code.co_name, code.co_filename) == ("<module>", file)
                if code is self._cell or (is_cell and file not in _PROMPTS):
                    return error
        return None if self.is_replaced else otherwise

    def move_here(self) -> None:
        """Go on in this thread, whatever became of the job or cell that began the run."""
        self.thread, self._cell, self._job = threading.current_thread(), None, None
        self.is_replaced = False


def end_left_behind(origin: Origin) -> None:
    """End the runs that one which begins at `origin` takes the place of."""
    for member in list(_members.values()):
        if member.is_left_for(origin):
            member.leave()


def join(
    handle: object,
    recorder: Recorder,
    origin: Origin,
    close: Callable[[BaseException | None], object],
    watch_again: Callable[[], None],
) -> None:
    """Follow a plain script's run, for which the script gets `handle`: a `Run` or a `Context`.

    Nothing of ours may refer to the handle, so that it lives just as long as the script holds it.
    """
    _members[recorder] = _Member(recorder, weakref.ref(handle), origin, close, watch_again)


def forget(recorder: Recorder) -> None:
    """Stop following a run that has been closed."""
    if member := _members.pop(recorder, None):
        member.watching.close()


def is_heard_by(recorder: Recorder) -> bool:
    """Whether a run captures this thread. Only the main thread's hear a thread with its own."""
    if (member := _members.get(recorder)) is None:
        return True
    if member.is_replaced():
        return False
    thread = threading.current_thread()
    is_own = member.origin.thread in (thread, threading.main_thread())
    member.has_heard |= is_own
    return is_own or all(other.origin.thread is not thread for other in list(_members.values()))


class _Member:
    """A run that is followed, with the means to close it and to open it again."""

    def __init__(
        self,
        recorder: Recorder,
        handle: Callable[[], object],
        origin: Origin,
        close: Callable[[BaseException | None], object],
        watch_again: Callable[[], None],
    ) -> None:
        self.origin = origin
        self.has_heard = False
        self._recorder = recorder
        self.handle = handle
        self._close = close
        self._watch_again = watch_again
        self._was_reopened = self._was_collected_for = False
        self.watching = contextlib.ExitStack()
        if origin.is_in_a_pools_task:
            pickler = sys.modules["multiprocessing.reduction"].ForkingPickler
            self.watching.enter_context(patched(pickler, "dumps", self._around_pickling))

    def is_left_for(self, new: Origin) -> bool:
        """Whether the run that begins at `new` takes this one's place."""
        recorder, old = self._recorder, self.origin
        if recorder.is_in_a_block or (old.thread is not new.thread and old.thread.is_alive()):
            return False
        if self.handle() is None or recorder.is_idle or old.outcome():
            return True
        # `[init() for ...]` makes several before it uses any.
        is_used = self.has_heard or recorder.is_working
        if old.place == new.place:
            return (old.is_named or is_used) and not self._was_reopened
        if is_used and gc.isenabled() and not self._was_collected_for:
            # What holds it, such as a trainer, is often in a cycle. Collecting is slow, so once.
            self._was_collected_for = True
            gc.collect()
        return self.handle() is None

    def is_replaced(self) -> bool:
        """Whether the script has let go of it for a later run, as `self.run = init()` does."""
        if (
            not self.origin.is_replaced
            and self.handle() is None
            and not self._recorder.is_in_a_block
        ):
            ours = [m for m in list(_members.values()) if m.origin.thread is self.origin.thread]
            self.origin.is_replaced = any(last.handle() is not None for last in ours[-1:])
        return self.origin.is_replaced

    def leave(self, error: BaseException | None = None) -> None:
        """End the run, in such a way that its next record opens it again."""
        recorder = self._recorder
        with recorder.lock:
            if recorder not in _members:
                return
            recorder.reach(Stage.WORKING)  # With `resume=True`, that may change its link.
            link = recorder.own_link
            renew = heartbeat.renewal(link.spec.uuid) if link else None
            with contextlib.suppress(StorageError):
                self._close(self.origin.outcome(error))
            if link and renew:
                self._await_use(link, renew)

    def _around_pickling(self, dumps: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """End the run before its task's result is sent, after which a pool kills its workers."""
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        callers = (f for f in frames if not _module_of(f).startswith(f"{_PACKAGE}."))
        sender = [_function_of(frame) for frame in itertools.islice(callers, 2)]
        if sender == [("multiprocessing.queues", "put"), _POOLS_WORKER]:
            _, _, (has_worked, result) = args[0]
            if not self._recorder.is_in_a_block:
                self.leave(None if has_worked else getattr(result, "exc", result))
        return dumps(*args, **kwargs)

    def _await_use(self, link: Link, renew: Callable[[], object]) -> None:
        recorder, append, pid = self._recorder, link.append, os.getpid()

        def reopen() -> None:
            with recorder.lock:
                if recorder.reopen and os.getpid() == pid:
                    recorder.reopen, recorder.closed, link.append = None, False, append
                    self._was_reopened = True
                    self.origin.move_here()
                    _members[recorder] = self
                    link.reopen()
                    heartbeat.start(link.spec.uuid, renew)
                    self._watch_again()

        def reopen_and_append(record: records.Record) -> None:
            reopen()
            append(record)

        recorder.reopen, link.append = reopen, reopen_and_append


def _places(frames: list[FrameType]) -> Iterator[tuple[object, int | str]]:
    """For each call that is in progress, the variable that gets its result, or else the call."""
    for frame in frames:
        code = frame.f_code
        operation, name = _next_instruction(code, frame.f_lasti)
        if operation.startswith(("STORE_NAME", "STORE_GLOBAL")):
            yield id(frame.f_globals), name
            return
        if operation.startswith(("STORE_FAST", "STORE_DEREF")):
            yield code, name[0] if isinstance(name, tuple) else name
        elif operation != "RETURN_VALUE":  # It only hands the run on.
            yield code, frame.f_lasti


@functools.lru_cache(maxsize=256)
def _next_instruction(code: CodeType, offset: int) -> tuple[str, Any]:
    later = (i for i in dis.get_instructions(code) if i.offset > offset)
    return next(((i.opname, i.argval) for i in later if i.opname not in _PASSED_OVER), ("", None))


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _function_of(frame: FrameType) -> tuple[str, str]:
    return _module_of(frame), frame.f_code.co_name


_members: dict[Recorder, _Member] = {}
os.register_at_fork(after_in_child=_members.clear)
