"""Deliver an attempt's spool to its server: journals, committed files, code and the trial's folder.

Every step can be repeated, and can run beside another process's, because the server alone knows how
far each stream has come. So a script has no lock for a frozen or forked process to keep. A managed
trial and its agent do share a lock, or both would send each checkpoint.
"""

import atexit
import contextlib
import dataclasses
import logging
import os
import queue
import stat
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from undeterred.errors import ServerUnreachable, StorageError, UndeterredError
from undeterred.journal import records
from undeterred.journal.backlog import Backlog, Slice
from undeterred.journal.files import Journal, JournalFile, RecordBatch
from undeterred.journal.spec import AttemptSpec
from undeterred.link.http import messages
from undeterred.link.http.connection import AttemptClient, FileChanged
from undeterred.link.http.messages import TRIAL_FOLDERS, Ack, FolderChanges
from undeterred.link.http.spool import AttemptSpool
from undeterred.storage import files, private_files, snapshot
from undeterred.system import interrupts, processes
from undeterred.system.disk import file_lock, writing_to
from undeterred.system.retry import retry
from undeterred.system.threads import Background

logger = logging.getLogger(__name__)

ROUND_SECONDS = 1.0
FLUSH_SECONDS = 30.0
_LONGEST_PAUSE_SECONDS = 10.0
_FOLDER_SECONDS = 30.0
_RETRY_SECONDS = 0.5
_LAST_ROUNDS = 3

_Versions = dict[str, tuple[int, int]]

_threads: dict[str, "UploadThread"] = {}
# Servers that a closing run has waited for in vain, so that the next does not wait again.
_given_up_on: set[str] = set()


class Uploader:
    """Delivers what a spool holds, in the thread that calls it."""

    def __init__(self, spool: AttemptSpool) -> None:
        self.spool = spool
        self.client = AttemptClient(spool)
        self.trial_id = 0
        self.delivered_bytes = 0
        self._positions: dict[str, int] = {}
        self._lost: set[str] = set()
        self._warnings: set[str] = set()
        self._has_sent_code = False

    def begin(self, **options: float) -> AttemptSpec | None:
        """Start the attempt on the server. Return None if it is another host's to start."""
        if (begun := self.spool.begun) is None and (start := self.spool.start_request):
            begun = self.client.call("PUT", "", AttemptSpec, start, **options)
            self.spool.write("begun", begun)
        self.trial_id = begun.trial_id if begun else 0
        return begun

    def deliver(self, *, with_folder: bool = True) -> None:
        """Deliver all that has been written, and last of all any request to finish."""
        lock = self.spool.root / "delivery.lock"
        locked = file_lock(lock) if self.spool.token else contextlib.nullcontext(True)
        with writing_to(self.spool.home.root), locked:
            ending = None if self.spool.has("ended") else self.spool.finish_request()
            if not self.trial_id:
                self.begin()
            self._deliver_journals()
            if not self._has_sent_code:
                self._deliver_code()
            if self.spool.is_mirrored and (with_folder or ending):
                for name in _mirror_trial_folder(self.spool, self.client):
                    self._warn(f"{name!r} in the trial's folder is not sent: it is no plain file.")
            if ending:
                self.client.call("POST", "/ending", None, ending)
                self.spool.write("ended", True)

    def _deliver_journals(self) -> None:
        folder, journals = self.spool.home.journals, self.spool.journals()
        for backlog in Backlog.survey(folder, journals, self._is_final).values():
            has_more = True
            while has_more:
                if slices := backlog.next_slices(self._positions):
                    self._send(slices)
                has_more = bool(slices) and not backlog.is_read(self._positions)
                for file in backlog.spent(self._positions):
                    file.path.unlink(missing_ok=True)

    def _is_final(self, file: JournalFile) -> bool:
        if file.is_closed() or file.writer_has_gone():
            return True
        # One whose first record is torn does not say who wrote it.
        return file.writer_process() is None and self.spool.is_abandoned()

    def _send(self, slices: Sequence[Slice]) -> None:
        query = {"lost": sorted(self._lost)}
        ack: Ack = self.client.call("POST", "/journals", Ack, slices, params=query)
        has_moved = False
        for part in slices:
            self._positions[part.writer] = position = ack.positions[part.writer]
            self.delivered_bytes += max(position - part.start, 0)
            has_moved |= max(position, part.file_start) != part.start
        for warning in ack.warnings:
            self._warn(warning)
        for name in ack.stored:
            self.spool.release(Path(name).name)
        if missing := set(ack.missing):
            for part in slices:
                self._upload(RecordBatch.of(part.data, part.start).records, missing)
        elif not has_moved:
            raise StorageError("A journal was damaged on its way to the server.")

    def _upload(self, batch: list[records.Record], missing: set[str]) -> None:
        for commit in filter(messages.is_commit, batch):
            name = messages.folder_name(commit)
            is_checkpoint = isinstance(commit, records.CheckpointSaved)
            folder = (self.spool.checkpoints if is_checkpoint else self.spool.artifacts) / name
            try:
                for path, digest in commit.files.items():
                    if digest.sha256 in missing and name not in self._lost:
                        self.client.upload(folder / path, digest)
                        self.delivered_bytes += digest.size
                        missing.remove(digest.sha256)
            except FileChanged:
                self._lost.add(name)  # Or it would hold up everything after it, for ever.

    def _deliver_code(self) -> None:
        if (start := self.spool.start_request) and (name := start.snapshot):
            with contextlib.suppress(FileNotFoundError):
                archive = snapshot.archive(self.spool.code, name)
                digest = files.digest(archive)
                while self.client.call("POST", f"/code/{name}", list[str], digest):
                    self.client.upload(archive, digest)
        self._has_sent_code = True

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)


def _mirror_trial_folder(spool: AttemptSpool, client: AttemptClient) -> list[str]:
    """Update the server's copy of the trial's folder, and return the names that cannot be sent.

    A file that is being rewritten goes next time.
    """
    root = spool.trial_folder
    sent = spool.read("mirrored", _Versions) or {}
    present, links, left_out = _list_folder(root)
    if spool.token:
        is_private = private_files.is_private_in(root / "work")
        for name in [n for n in present if n.startswith("work/") and present[n] != sent.get(n)]:
            if _is_code(name, present[name]) or is_private(name.removeprefix("work/")):
                del present[name]
        left_out = [name for name in left_out if not (root / name).is_symlink()]  # Its `links`.
    if present == sent:
        return left_out
    changes = FolderChanges({}, {}, sorted(sent.keys() - present.keys()))
    for name in (name for name, version in present.items() if sent.get(name) != version):
        if name in links:
            changes.links[name] = links[name]
        else:
            with contextlib.suppress(FileNotFoundError):
                changes.files[name] = files.digest(root / name)
    while missing := set(client.call("POST", "/folder", list[str], changes)):
        for name, digest in list(changes.files.items()):
            if digest.sha256 in missing:
                try:
                    client.upload(root / name, digest)
                    missing.remove(digest.sha256)
                except FileChanged:
                    del changes.files[name]
    for name in changes.removed:
        del sent[name]
    spool.write(
        "mirrored", sent | {name: present[name] for name in (*changes.files, *changes.links)}
    )
    return left_out


def restore_model_dir(spool: AttemptSpool, client: AttemptClient) -> None:
    """Download the trial's `model_dir`, so that adding to one of its files does not replace it."""
    with writing_to(spool.root), tempfile.TemporaryDirectory(dir=spool.root) as scratch:
        client.fetch("/model-dir", Path(scratch, "tar"))
        with tarfile.open(Path(scratch, "tar")) as tar:
            files.unpack(tar, spool.trial_folder / "model_dir")
    spool.write("mirrored", _list_folder(spool.trial_folder)[0])


def _is_code(name: str, version: tuple[int, int]) -> bool:
    """Whether a file is of the snapshot, which the server unpacks itself. Those date from 1970."""
    return version[1] == 0 or "/__pycache__/" in name


def _list_folder(root: Path) -> tuple[_Versions, dict[str, str], list[str]]:
    """List a trial's folder. No link is followed, and one to a name beside it stays a link."""
    present, links, left_out = {}, {}, []
    for top in TRIAL_FOLDERS:
        for parent, folders, others in os.walk(root / top):
            for path in (Path(parent, entry) for entry in (*folders, *others)):
                name = str(path.relative_to(root))
                with contextlib.suppress(FileNotFoundError):
                    status = path.lstat()
                    target = str(path.readlink()) if stat.S_ISLNK(status.st_mode) else ""
                    if stat.S_ISDIR(status.st_mode):
                        continue
                    is_beside = target not in ("", ".", "..") and "/" not in target
                    is_plain = stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK)
                    if (is_beside or is_plain) and files.is_utf8(name + target):
                        present[name] = status.st_size, status.st_mtime_ns
                        if is_beside:
                            links[name] = target
                    else:
                        left_out.append(name)
    return present, links, left_out


@dataclasses.dataclass
class _FlushRequest:
    """A round that someone is waiting for."""

    with_folder: bool
    done: threading.Event = dataclasses.field(default_factory=threading.Event)


class UploadThread:
    """Delivers an attempt's spool while its script goes on. A signal handler may call any method.

    Each process has one for each attempt. The script's own delivers all of the attempt's journals,
    and that of a forked or unpickled copy takes over only where the script's is absent.
    """

    def __init__(self, spool: AttemptSpool) -> None:
        self.uploader = Uploader(spool)
        # Why the latest round failed, if it did.
        self.error: UndeterredError | None = None
        self._spool = spool
        self._url = self.uploader.client.url
        start = spool.start_request
        self._script = start.process if start else None
        self._is_scripts_own = self._script == processes.Process.current()
        # Whether the spool goes when this process exits.
        self.clears_up = self._is_scripts_own
        self._flushes: queue.SimpleQueue[_FlushRequest] = queue.SimpleQueue()
        self._journals: set[Journal] = set()
        self._running = threading.Lock()
        self._folder_due = time.monotonic() + _FOLDER_SECONDS
        self._pause = ROUND_SECONDS
        self._warned_of: set[type] = set()
        self._is_finishing = False
        self._is_handed_over = False

    @classmethod
    def of(cls, spool: AttemptSpool) -> "UploadThread":
        if spool.uuid not in _threads:
            if not _threads:
                _finish_all_as_a_worker_exits()
            _threads.setdefault(spool.uuid, cls(spool))
        return _threads[spool.uuid]

    def register(self, journal: Journal) -> None:
        """Register a journal for upload."""
        self._journals.add(journal)
        self.wake()

    def wake(self) -> bool:
        """Start the thread. Return False if none can start, as when Python is shutting down."""
        if self._running.acquire(blocking=False):
            try:
                Background("upload", self._run).start()
            except RuntimeError:
                self._running.release()
                return False
        return True

    def flush(self, timeout: float, *, with_folder: bool = False) -> None:
        """Wait for one whole round, and raise its error.

        The timeout restarts whenever the server accepts bytes.
        """
        request, began = _FlushRequest(with_folder), time.monotonic()
        self._flushes.put(request)
        if not self.wake():
            self._round()
        while not request.done.is_set():
            left = max(began, self.uploader.client.last_progress) + timeout - time.monotonic()
            if left <= 0:
                raise ServerUnreachable(f"{self._url} does not answer.")
            request.done.wait(left)
        if error := self.error:
            raise error.with_traceback(None)

    def finish(self) -> None:
        """Deliver everything, trying again for as long as the server may be coming back."""
        self._close_journals()
        if self._is_handed_over:
            return
        timeout = ROUND_SECONDS if self._url in _given_up_on else FLUSH_SECONDS
        deadline = time.monotonic() + timeout
        self._is_finishing, is_delivered, error = True, False, None
        try:
            with interrupts.allowed():
                retry(
                    lambda: self._last_rounds(deadline),
                    StorageError,
                    pause=_RETRY_SECONDS,
                    should_retry=lambda _: time.monotonic() + 2 * _RETRY_SECONDS <= deadline,
                )
            is_delivered = True
        except UndeterredError as last_error:
            error = last_error
            _given_up_on.add(self._url)
        finally:
            self._is_finishing = False
            if not is_delivered:
                self._is_handed_over = True
                error = error or self.error
                is_news = error is not None and type(error) not in self._warned_of
                logger.warning(
                    "%sNot all of this run has reached %s. The rest is safe in %s, and "
                    "`undeterred sync` will deliver it.",
                    f"{error} " if is_news else "",
                    self._url,
                    self._spool.home.root,
                )

    def finish_at_exit(self) -> None:
        if not self._script_delivers():
            self.finish()
        # Not before, as a script may go on using its trial's folder after its run has ended.
        if self.clears_up and not self._is_handed_over and self._spool.is_delivered():
            self._spool.remove()

    def hand_over(self) -> None:
        """Leave the rest of the delivery to another process."""
        self._is_handed_over = True

    def take_back(self) -> None:
        """Undo `hand_over` or a failed `finish`, as the attempt goes on after all."""
        self._is_handed_over = False

    def note_error(self, error: UndeterredError) -> None:
        """Record why a round failed, and warn once of each kind of error."""
        self.error = error
        if not self._is_finishing and type(error) not in self._warned_of:
            self._warned_of.add(type(error))
            logger.warning(
                "%s Training goes on, and its results are kept until they can be delivered.",
                error,
            )

    def _close_journals(self) -> None:
        """Close the journals, as an open file stays in the spool. A later record opens another."""
        with contextlib.suppress(KeyError):  # Another thread may take the last.
            for _ in range(len(self._journals)):
                with contextlib.suppress(StorageError):
                    self._journals.pop().close()

    def _last_rounds(self, deadline: float) -> None:
        """Flush a few times at most, as other threads may still be writing and never stop."""
        for _ in range(_LAST_ROUNDS):
            self.flush(deadline - time.monotonic(), with_folder=True)
            if not self._journals:
                return
            self._close_journals()

    def _run(self) -> None:
        while True:
            try:
                while self._has_work():
                    with contextlib.suppress(queue.Empty):
                        self._flushes.put(self._flushes.get(timeout=self._pause))
                    if not (self._flushes.empty() and self._script_delivers()):
                        self._round()
            finally:
                self._running.release()
            # Work that came since the last look found this thread running, and started none.
            if not (self._has_work() and self._running.acquire(blocking=False)):
                return

    def _round(self) -> None:
        flushes = [self._flushes.get() for _ in range(self._flushes.qsize())]
        began = time.monotonic()
        with_folder = began >= self._folder_due or any(e.with_folder for e in flushes)
        try:
            self.uploader.deliver(with_folder=with_folder)
        except UndeterredError as error:
            self.note_error(error)
        else:
            self.error = None
            _given_up_on.discard(self._url)
            # A delivery costs a server much the same whatever its size, so a busy one gets fewer.
            # Nor may a large file that keeps changing take up the line.
            now = time.monotonic()
            rest = 10 * (now - began)
            self._pause = min(max(ROUND_SECONDS, rest), _LONGEST_PAUSE_SECONDS)
            if with_folder:
                self._folder_due = now + max(_FOLDER_SECONDS, rest)
        for request in flushes:
            request.done.set()

    def _has_work(self) -> bool:
        is_open = self._is_scripts_own and not self._spool.is_delivered()
        return is_open or not self._flushes.empty() or bool(self._spool.journals())

    def _script_delivers(self) -> bool:
        if self._is_scripts_own or self._script is None:
            return False
        return self._script.runs_here() and not self._spool.has("ending")


@atexit.register
def _finish_all() -> None:
    with contextlib.suppress(KeyboardInterrupt):
        for thread in list(_threads.values()):
            thread.finish_at_exit()


def _finish_all_as_a_worker_exits() -> None:
    """Register with `multiprocessing` too, as a forked worker's exit skips `atexit`."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, _finish_all, exitpriority=-1)  # After its runs have closed, at 0.


os.register_at_fork(after_in_child=_threads.clear)
