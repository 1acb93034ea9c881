"""Deliver what a spool holds for one attempt.

Every step can be repeated, and can run beside another process's: the server alone knows how far
each stream has come. So a script has no lock for a frozen or forked process to keep. A managed
trial and its agent do take turns, or both would send each checkpoint.
"""

import contextlib
import logging
from pathlib import Path

from undeterred.errors import StorageError
from undeterred.store.intake import records
from undeterred.store.intake.journal import JournalFile, Stretch
from undeterred.store.places import files, snapshot
from undeterred.store.places.disk import writing_to
from undeterred.store.remote import admission, mirror
from undeterred.store.remote.messages import Receipt
from undeterred.store.remote.outbox import Outbox
from undeterred.store.remote.sender import FileChanged, Sender
from undeterred.store.remote.turns import turn
from undeterred.store.spec import AttemptSpec

logger = logging.getLogger(__name__)


class Dispatch:
    def __init__(self, outbox: Outbox) -> None:
        assert outbox.spool.url is not None
        self.outbox = outbox
        self.sender = Sender(outbox.spool.url, outbox.uuid, outbox.token)
        self.trial_id = 0
        self.delivered_bytes = 0
        self._positions: dict[str, int] = {}
        self._lost: set[str] = set()
        self._warnings: set[str] = set()
        self._has_sent_code = False

    def begin(self, **options: float) -> AttemptSpec | None:
        """None where the attempt is another host's to begin."""
        if (begun := self.outbox.begun) is None and (beginning := self.outbox.beginning):
            begun = self.sender.call("PUT", "", AttemptSpec, beginning, **options)
            self.outbox.write("begun", begun)
        self.trial_id = begun.trial_id if begun else 0
        return begun

    def deliver(self, *, with_folder: bool = True) -> None:
        """Everything that has been written so far, and last of all the ending if there is one."""
        lock = self.outbox.root / "delivery.lock"
        own_turn = turn(lock) if self.outbox.token else contextlib.nullcontext(True)
        with writing_to(self.outbox.spool.root), own_turn:
            ending = None if self.outbox.has("ended") else self.outbox.ending()
            if not self.trial_id:
                self.begin()
            unfinished = set()
            for file in self.outbox.journals():
                if file.writer not in unfinished and not self._deliver_journal(file):
                    unfinished.add(file.writer)
            if not self._has_sent_code:
                self._deliver_code()
            if self.outbox.is_mirrored and (with_folder or ending):
                for name in mirror.update(self.outbox, self.sender):
                    self._warn(f"{name!r} in the trial's folder is not sent: it is no plain file.")
            if ending:
                self.sender.call("POST", "/ending", None, ending)
                self.outbox.write("ended", True)

    def _deliver_journal(self, file: JournalFile) -> bool:
        """Return whether the file is done with."""
        try:
            # Asked before reading: a writer that stops in between may have appended more.
            is_complete = file.is_closed() or file.writer_has_gone()
            end = file.start + file.path.stat().st_size
            while (position := max(self._positions.get(file.writer, 0), file.start)) < end:
                if not self._send(file, position):
                    if is_complete and file.read(position).damaged:
                        file.keep_as_damaged()
                    break
            # One whose first record is torn does not say who wrote it.
            if not is_complete and file.writer_process() is None and self.outbox.is_abandoned():
                is_complete = True
                if file.read(file.start).damaged:
                    file.keep_as_damaged()
            if is_complete:
                file.path.unlink()
        except FileNotFoundError:
            return True  # Another process got there first.
        return is_complete

    def _send(self, file: JournalFile, position: int) -> bool:
        """Return False if what follows the position is torn or damaged."""
        data = file.bytes_from(position)
        query = {"file_start": file.start, "start": position, "lost": sorted(self._lost)}
        path = f"/journals/{file.writer}"
        receipt: Receipt = self.sender.call("POST", path, Receipt, params=query, content=data)
        self._positions[file.writer] = receipt.position
        for warning in receipt.warnings:
            self._warn(warning)
        for name in receipt.stored:
            self.outbox.let_go_of(Path(name).name)
        if receipt.missing:
            self._upload(Stretch.of(data, position).records, set(receipt.missing))
            return True
        if max(receipt.position, file.start) != position:
            self.delivered_bytes += max(receipt.position - position, 0)
            return True
        if Stretch.of(data, position).records:
            raise StorageError("A journal was damaged on its way to the server.")
        return False

    def _upload(self, batch: list[records.Record], missing: set[str]) -> None:
        for commit in filter(admission.is_commit, batch):
            name = admission.folder_name(commit)
            is_checkpoint = isinstance(commit, records.CheckpointSaved)
            folder = (self.outbox.checkpoints if is_checkpoint else self.outbox.artifacts) / name
            try:
                for path, digest in commit.files.items():
                    if digest.sha256 in missing and name not in self._lost:
                        self.sender.upload(folder / path, digest)
                        self.delivered_bytes += digest.size
                        missing.remove(digest.sha256)
            except FileChanged:
                self._lost.add(name)  # Or it would hold up everything after it, for ever.

    def _deliver_code(self) -> None:
        if (beginning := self.outbox.beginning) and (name := beginning.snapshot):
            with contextlib.suppress(FileNotFoundError):
                archive = snapshot.archive(self.outbox.code, name)
                digest = files.digest(archive)
                while self.sender.call("POST", f"/code/{name}", list[str], digest):
                    self.sender.upload(archive, digest)
        self._has_sent_code = True

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning("%s", message)
