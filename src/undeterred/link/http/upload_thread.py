"""The thread that delivers an attempt's journals and files while its script goes on."""

import atexit
import contextlib
import dataclasses
import logging
import os
import queue
import sys
import threading
import time

from undeterred.errors import ServerUnreachable, StorageError, UndeterredError
from undeterred.journal.files import Journal
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.uploader import Uploader
from undeterred.system import interrupts, processes
from undeterred.system.threads import Background

logger = logging.getLogger(__name__)

ROUND_SECONDS = 1.0
PATIENCE_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 10.0
_FOLDER_SECONDS = 30.0
_RETRY_SECONDS = 0.5
_LAST_ROUNDS = 3

_couriers: dict[str, "UploadThread"] = {}
# Servers that a closing run has waited for in vain, so that the next does not wait again.
_given_up_on: set[str] = set()


@dataclasses.dataclass
class _FlushRequest:
    """A round that someone is waiting for."""

    with_folder: bool
    done: threading.Event = dataclasses.field(default_factory=threading.Event)


class UploadThread:
    """One for each attempt in each process. A signal handler may call any method.

    The script's own courier delivers all of the attempt's journals in its spool. That of a forked
    or unpickled copy takes over only where there is no such courier.
    """

    def __init__(self, outbox: AttemptSpool) -> None:
        self.dispatch = Uploader(outbox)
        # Why the latest round failed, if it did.
        self.trouble: UndeterredError | None = None
        self._outbox = outbox
        self._url = self.dispatch.sender.url
        beginning = outbox.beginning
        self._script = beginning.process if beginning else None
        self._is_scripts_own = self._script == processes.Process.current()
        # Whether the outbox goes when this process exits.
        self.clears_up = self._is_scripts_own
        self._errands: queue.SimpleQueue[_FlushRequest] = queue.SimpleQueue()
        self._journals: set[Journal] = set()
        self._running = threading.Lock()
        self._folder_due = time.monotonic() + _FOLDER_SECONDS
        self._pause = ROUND_SECONDS
        self._warned_of: set[type] = set()
        self._is_finishing = False
        self._has_left_it = False

    @classmethod
    def of(cls, outbox: AttemptSpool) -> "UploadThread":
        if outbox.uuid not in _couriers:
            if not _couriers:
                _finish_all_as_a_worker_exits()
            _couriers.setdefault(outbox.uuid, cls(outbox))
        return _couriers[outbox.uuid]

    def follow(self, journal: Journal) -> None:
        """One of this process's, which has opened a file."""
        self._journals.add(journal)
        self.wake()

    def wake(self) -> bool:
        """Return False if there can be no thread, as when Python is shutting down."""
        if self._running.acquire(blocking=False):
            try:
                Background("courier", self._run).start()
            except RuntimeError:
                self._running.release()
                return False
        return True

    def catch_up(self, patience: float, *, with_folder: bool = False) -> UndeterredError | None:
        """Wait for one whole round, and return why it failed. Progress renews the patience."""
        errand, began = _FlushRequest(with_folder), time.monotonic()
        self._errands.put(errand)
        if not self.wake():
            self._round()
        while not errand.done.is_set():
            left = max(began, self.dispatch.sender.last_progress) + patience - time.monotonic()
            if left <= 0:
                return ServerUnreachable(f"{self._url} does not answer.")
            errand.done.wait(left)
        return self.trouble

    def finish(self) -> None:
        """Deliver everything, trying again for as long as the server may be coming back."""
        self._close_journals()
        if self._has_left_it:
            return
        patience = ROUND_SECONDS if self._url in _given_up_on else PATIENCE_SECONDS
        deadline = time.monotonic() + patience
        self._is_finishing, is_delivered, trouble = True, False, None
        try:
            with interrupts.allowed():
                while trouble := self._last_rounds(deadline):
                    is_passing = isinstance(trouble, StorageError)
                    if not is_passing or time.monotonic() + 2 * _RETRY_SECONDS > deadline:
                        _given_up_on.add(self._url)
                        return
                    time.sleep(_RETRY_SECONDS)
            is_delivered = True
        finally:
            self._is_finishing = False
            if not is_delivered:
                self._has_left_it = True
                is_news = trouble is not None and type(trouble) not in self._warned_of
                logger.warning(
                    "%sNot all of this run has reached %s. The rest is safe in %s, and "
                    "`undeterred sync` will deliver it.",
                    f"{trouble} " if is_news else "",
                    self._url,
                    self._outbox.spool.root,
                )

    def hand_over(self) -> None:
        """Another process will finish the delivery."""
        self._has_left_it = True

    def take_back(self) -> None:
        """The attempt goes on after all, so there is more to deliver."""
        self._has_left_it = False

    def note(self, trouble: UndeterredError) -> None:
        self.trouble = trouble
        if not self._is_finishing and type(trouble) not in self._warned_of:
            self._warned_of.add(type(trouble))
            logger.warning(
                "%s Training goes on, and its results are kept until they can be delivered.",
                trouble,
            )

    def _close_journals(self) -> None:
        """An open file could grow, and so stays in the spool. A later record opens another."""
        with contextlib.suppress(KeyError):  # Another thread may take the last.
            for _ in range(len(self._journals)):
                with contextlib.suppress(StorageError):
                    self._journals.pop().close()

    def _last_rounds(self, deadline: float) -> UndeterredError | None:
        """Other threads may still be writing, and may never stop."""
        for _ in range(_LAST_ROUNDS):
            trouble = self.catch_up(deadline - time.monotonic(), with_folder=True)
            if trouble or not self._journals:
                return trouble
            self._close_journals()
        return None

    def _run(self) -> None:
        while True:
            try:
                while self._has_work():
                    with contextlib.suppress(queue.Empty):
                        self._errands.put(self._errands.get(timeout=self._pause))
                    if not (self._errands.empty() and self._is_relieved()):
                        self._round()
            finally:
                self._running.release()
            # Work that came since the last look found this thread running, and started none.
            if not (self._has_work() and self._running.acquire(blocking=False)):
                return

    def _round(self) -> None:
        errands = [self._errands.get() for _ in range(self._errands.qsize())]
        began = time.monotonic()
        with_folder = began >= self._folder_due or any(e.with_folder for e in errands)
        try:
            self.dispatch.deliver(with_folder=with_folder)
        except UndeterredError as trouble:
            self.note(trouble)
        else:
            self.trouble = None
            _given_up_on.discard(self._url)
            # A delivery costs a server much the same whatever its size, so a busy one gets fewer.
            # Nor may a large file that keeps changing take up the line.
            now = time.monotonic()
            rest = 10 * (now - began)
            self._pause = min(max(ROUND_SECONDS, rest), _LONGEST_PAUSE_SECONDS)
            if with_folder:
                self._folder_due = now + max(_FOLDER_SECONDS, rest)
        for errand in errands:
            errand.done.set()

    def _has_work(self) -> bool:
        is_open = self._is_scripts_own and not self._outbox.is_delivered()
        return is_open or not self._errands.empty() or bool(self._outbox.journals())

    def _is_relieved(self) -> bool:
        if self._is_scripts_own or self._script is None:
            return False
        return self._script.runs_here() and not self._outbox.has("ending")

    def _finish_at_exit(self) -> None:
        if not self._is_relieved():
            self.finish()
        # Not before, as a script may go on using its trial's folder after its run has ended.
        if self.clears_up and not self._has_left_it and self._outbox.is_delivered():
            self._outbox.remove()


@atexit.register
def _finish_all() -> None:
    with contextlib.suppress(KeyboardInterrupt):
        for courier in list(_couriers.values()):
            courier._finish_at_exit()


def _finish_all_as_a_worker_exits() -> None:
    """A forked worker leaves by `os._exit`, past `atexit`."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _finish_all, exitpriority=-1)  # After its runs have closed, at 0.


os.register_at_fork(after_in_child=_couriers.clear)
