"""Deliver what a spool holds for one attempt.

Every step can be repeated, and can run beside another process's: the server alone knows how far
each stream has come. So a script has no lock for a frozen or forked process to keep. A managed
trial and its agent do take turns, or both would send each checkpoint.
"""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from undeterred.errors import StorageError
from undeterred.journal import records
from undeterred.journal.backlog import Backlog, Slice
from undeterred.journal.files import JournalFile, RecordBatch
from undeterred.journal.spec import AttemptSpec
from undeterred.link.http import mirror, validation
from undeterred.link.http.attempt_client import AttemptClient, FileChanged
from undeterred.link.http.messages import Ack
from undeterred.link.http.spool import AttemptSpool
from undeterred.storage import files, snapshot
from undeterred.system.disk import file_lock, writing_to

logger = logging.getLogger(__name__)


class Uploader:
    def __init__(self, outbox: AttemptSpool) -> None:
        assert outbox.spool.url is not None
        self.outbox = outbox
        self.sender = AttemptClient(outbox.spool.url, outbox.uuid, outbox.token)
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
        own_turn = file_lock(lock) if self.outbox.token else contextlib.nullcontext(True)
        with writing_to(self.outbox.spool.root), own_turn:
            ending = None if self.outbox.has("ended") else self.outbox.ending()
            if not self.trial_id:
                self.begin()
            self._deliver_journals()
            if not self._has_sent_code:
                self._deliver_code()
            if self.outbox.is_mirrored and (with_folder or ending):
                for name in mirror.update(self.outbox, self.sender):
                    self._warn(f"{name!r} in the trial's folder is not sent: it is no plain file.")
            if ending:
                self.sender.call("POST", "/ending", None, ending)
                self.outbox.write("ended", True)

    def _deliver_journals(self) -> None:
        folder, files = self.outbox.spool.journals, self.outbox.journals()
        for backlog in Backlog.survey(folder, files, self._is_final).values():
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
        return file.writer_process() is None and self.outbox.is_abandoned()

    def _send(self, slices: Sequence[Slice]) -> None:
        receipt = self._post(slices)
        has_moved = False
        for part, position in zip(
            slices, [receipt.position, *receipt.other_positions], strict=True
        ):
            self._positions[part.writer] = position
            self.delivered_bytes += max(position - part.start, 0)
            has_moved |= max(position, part.file_start) != part.start
        for warning in receipt.warnings:
            self._warn(warning)
        for name in receipt.stored:
            self.outbox.let_go_of(Path(name).name)
        if missing := set(receipt.missing):
            for part in slices:
                self._upload(RecordBatch.of(part.data, part.start).records, missing)
        elif not has_moved:
            raise StorageError("A journal was damaged on its way to the server.")

    def _post(self, slices: Sequence[Slice]) -> Ack:
        query: dict[str, Any] = {"lost": sorted(self._lost)}
        if len(slices) > 1:
            receipt: Ack = self.sender.call("POST", "/journals", Ack, slices, params=query)
        else:
            (part,) = slices
            query |= {"file_start": part.file_start, "start": part.start}
            path = f"/journals/{part.writer}"
            receipt = self.sender.call("POST", path, Ack, params=query, content=part.data)
        return receipt

    def _upload(self, batch: list[records.Record], missing: set[str]) -> None:
        for commit in filter(validation.is_commit, batch):
            name = validation.folder_name(commit)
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
