"""The link of an attempt whose store a server holds. It writes to a spool, and never waits."""

import contextlib
import math
import os
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from undeterred.errors import CheckpointNotFound, ServerUnreachable, UndeterredError
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.records import StepCounts
from undeterred.journal.spec import AttemptSpec
from undeterred.link.base import Link, import_rows
from undeterred.link.http import messages, upload_thread
from undeterred.link.http.attempt_client import AttemptClient
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.upload_thread import UploadThread
from undeterred.storage import files
from undeterred.system import permissions
from undeterred.system.disk import file_lock, writing_to

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow, TrialRow

# For a question in the training loop, which has an answer without the server too.
_GLANCE_SECONDS = 1.0


class RemoteLink(Link):
    def __init__(self, spec: AttemptSpec) -> None:
        self._outbox = AttemptSpool.of(spec)
        spool = self._outbox.spool
        permissions.create(spool)
        super().__init__(msgspec.structs.replace(spec, home=str(spool.root)))
        self._trial_id = spec.trial_id
        self._best: float | None = None
        self._unwanted: set[str] = set()

    @property
    def trial_id(self) -> int:
        """0 until the server has answered."""
        if not self._trial_id and (begun := self._outbox.begun):
            self._trial_id = begun.trial_id
        return self._trial_id or self._courier.dispatch.trial_id

    def report(self, report: records.Report) -> None:
        super().report(report)
        if report.group == records.VALIDATION:
            self._note_validation(report.metrics.get(self._searcher.get("metric", "")))

    def experiment_best(self) -> float | None:
        """Of this process's validations, and of the others as far as the server tells at once."""
        beginning = self._outbox.beginning
        is_alone = beginning and self.spec.number == 1 and not beginning.external_experiment_id
        if not is_alone and self._courier.trouble is None:
            with contextlib.suppress(UndeterredError):
                best = self._sender.call("GET", "/best", Any, timeout=_GLANCE_SECONDS)
                self._note_validation(best)
        return self._best

    def trial_folder(self) -> Path:
        return self._outbox.trial_folder

    def delete_checkpoint(self, storage_id: str) -> None:
        self._unwanted.add(storage_id)
        self.append(records.CheckpointUnwanted(storage_id))

    def checkpoint_folder(self, storage_id: str) -> Path:
        """A run can read its latest checkpoint from the spool, while the server is down."""
        if storage_id in self._unwanted:
            raise CheckpointNotFound(f"Checkpoint {storage_id} has been deleted.")
        own, restored = self._outbox.checkpoints / storage_id, self._outbox.restored / storage_id
        is_committed = (own / files.METADATA_FILE).exists() and own not in self._uncommitted
        if "/" not in storage_id and is_committed:
            # The courier may delete it at any moment, but only once the server has it.
            with contextlib.suppress(UndeterredError), self._restoring(restored) as staged:
                shutil.copytree(own, staged, copy_function=os.link)
                if not own.exists():
                    raise CheckpointNotFound(storage_id)
            if restored.exists():
                return restored
        return super().checkpoint_folder(storage_id)

    def automatic_splits(self, trial_id: int) -> dict[str, records.Split]:
        return dict(self._ask(f"/splits/{trial_id}", dict[str, records.Split]))

    def last_steps(self) -> dict[str, int]:
        return dict(self._ask("/last-steps", dict[str, int]))

    def step_counts(self) -> StepCounts:
        counts: StepCounts = self._ask("/step-counts", StepCounts)
        return counts

    def trial(self) -> "TrialRow":
        row: TrialRow = self._ask("/trial", import_rows().TrialRow)
        return row

    @property
    def _courier(self) -> UploadThread:
        """Looked up each time, since a forked child has its own."""
        return UploadThread.of(self._outbox)

    @property
    def _sender(self) -> AttemptClient:
        return self._courier.dispatch.sender

    @property
    def _searcher(self) -> Mapping[str, Any]:
        return self.spec.config.get("searcher") or {}

    def _new_journal(self) -> Journal:
        return Journal(self._home.journals, self.spec.uuid, on_new_file=self._tell_courier)

    def _tell_courier(self) -> None:
        self._courier.follow(self._journal)

    def _remove_replaced_artifacts(self) -> None:
        """The server does."""

    def _note_validation(self, value: Any) -> None:
        if isinstance(value, int | float) and math.isfinite(value):
            better = min if self._searcher.get("smaller_is_better", True) else max
            self._best = float(value if self._best is None else better(value, self._best))

    def _checkpoint_row(self, storage_id: str) -> "CheckpointRow":
        path = f"/checkpoints/{urllib.parse.quote(storage_id, safe='')}"
        row: CheckpointRow = self._ask(path, import_rows().CheckpointRow)
        return row

    def _folder_of(self, row: "CheckpointRow") -> Path:
        messages.require_inside(row.uuid)
        messages.require_sound(row.files)
        folder = self._outbox.restored / row.uuid
        with file_lock(self._outbox.root / "restoring.lock"):
            if not folder.exists():
                with self._restoring(folder) as staged:
                    self._download(row, staged)
        return folder

    def _download(self, row: "CheckpointRow", target: Path) -> None:
        target.mkdir()
        for name, digest in row.files.items():
            if name.endswith("/"):
                (target / name).mkdir(parents=True, exist_ok=True)
            else:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                self._sender.download(row.uuid, name, digest, target / name)

    @contextlib.contextmanager
    def _restoring(self, folder: Path) -> Iterator[Path]:
        """What is made at the path that this gives becomes `folder`, unless another rank's has."""
        with writing_to(folder.parent):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                yield Path(scratch, "new")
                try:
                    Path(scratch, "new").rename(folder)
                except OSError:
                    if not folder.exists():
                        raise

    def _catch_up(self) -> None:
        if trouble := self._courier.catch_up(upload_thread.PATIENCE_SECONDS):
            raise ServerUnreachable(f"Only the server can answer this. {trouble}")

    def _ask(self, path: str, kind: Any, method: str = "GET") -> Any:
        """The answer takes in everything that has been written here."""
        self._catch_up()
        return self._sender.call(method, path, kind)
