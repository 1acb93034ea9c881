"""The transports and the file area of an attempt whose store a server holds.

The attempt writes to a spool on its own host, which `upload` delivers. A plain script never waits
for its server in the training loop, and a managed trial on a node waits out an outage.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec

from undeterred.errors import CheckpointNotFound, ServerUnreachable, UndeterredError
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.spec import AttemptSpec
from undeterred.link import requests
from undeterred.link.file_area import FileArea
from undeterred.link.http import messages, upload
from undeterred.link.http.connection import AttemptClient, through_outage
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.upload import Uploader, UploadThread
from undeterred.link.requests import Reply, Request, Transport
from undeterred.storage import files, locations
from undeterred.system import permissions
from undeterred.system.disk import atomic_write, file_lock, writing_to

if TYPE_CHECKING:
    from undeterred.catalog.rows import CheckpointRow

# For a question in the training loop, which has an answer without the server too.
_BRIEF_SECONDS = 1.0


def link_parts(spec: AttemptSpec) -> tuple[AttemptSpec, Journal, FileArea, Transport]:
    """Return the arguments of a remote attempt's `Link`, with the spool as the spec's home."""
    spool = AttemptSpool.of(spec)
    permissions.create(spool.home)
    spec = msgspec.structs.replace(spec, home=str(spool.home.root))
    area = SpoolArea(spec, spool)
    if spec.managed:  # The node's agent delivers its journal.
        return spec, Journal(spool.home.journals, spec.uuid), area, NodeTransport(spool)
    journal: Journal = Journal(
        spool.home.journals, spec.uuid, on_new_file=lambda: UploadThread.of(spool).register(journal)
    )
    return spec, journal, area, ScriptTransport(spec, spool, journal)


class NodeTransport:
    """HTTP for a managed trial, which gets the replies that it would get beside its store."""

    def __init__(self, spool: AttemptSpool) -> None:
        self._uploader = Uploader(spool)

    def send(self, request: Request[Reply]) -> Reply:
        def deliver_and_send() -> Reply:
            self._uploader.deliver(with_folder=False)
            return self._uploader.client.send(request)

        return through_outage(deliver_and_send)


class ScriptTransport:
    """HTTP for a plain script. What a training loop asks is answered even without the server."""

    def __init__(self, spec: AttemptSpec, spool: AttemptSpool, journal: Journal) -> None:
        self._spec = spec
        self._spool = spool
        self._journal = journal
        self._servers_best: float | None = None

    def send(self, request: Request[Reply]) -> Reply:
        thread = UploadThread.of(self._spool)  # Looked up each time: a forked child has its own.
        reply: Any = None
        if isinstance(request, requests.GetTrialId):
            begun = self._spool.begun
            reply = begun.trial_id if begun else thread.uploader.trial_id
        elif isinstance(request, requests.GetBest):
            reply = self._best(thread, request)
        elif isinstance(request, requests.DeleteCheckpoint):
            self._journal.append(records.CheckpointUnwanted(request.uuid))
        else:
            try:
                thread.flush(upload.FLUSH_SECONDS)
            except UndeterredError as error:
                raise ServerUnreachable(f"Only the server can answer this. {error}") from None
            reply = thread.uploader.client.send(request)
        return cast(Reply, reply)

    def _best(self, thread: UploadThread, request: requests.GetBest) -> float | None:
        """Return the best of this process's validations and of those the server tells at once."""
        start = self._spool.start_request
        is_alone = start and self._spec.number == 1 and not start.external_experiment_id
        if not is_alone and thread.error is None:
            with contextlib.suppress(UndeterredError):
                best = thread.uploader.client.send(request, timeout=_BRIEF_SECONDS)
                self._servers_best = requests.best_of(self._spec, best, self._servers_best)
        return requests.best_of(self._spec, request.own_best, self._servers_best)


class SpoolArea(FileArea):
    """An attempt's files in its spool, where they wait for delivery or have been downloaded."""

    def __init__(self, spec: AttemptSpec, spool: AttemptSpool) -> None:
        # A script keeps its code with its other files, and a node's trials share theirs.
        super().__init__(spec, None if spec.managed else spool.code)
        self._spool = spool
        self._is_managed = spec.managed
        self._deleted: set[str] = set()

    def read(self, row: "CheckpointRow") -> Path:
        if not self._is_managed:
            return self._download(row)
        # A node has keys for its own bucket. The server fetches from any other.
        if locations.is_url(row.location) and row.location.startswith(f"{self._storage}/"):
            return super().read(row)
        return through_outage(lambda: self._download(row))

    def find_spooled(self, storage_id: str) -> Path | None:
        """A run can read its latest checkpoint from the spool, even while the server is down."""
        if storage_id in self._deleted:
            raise CheckpointNotFound(f"Checkpoint {storage_id} has been deleted.")
        own, restored = self._spool.checkpoints / storage_id, self._spool.restored / storage_id
        if own in self._uncommitted or not (own / files.METADATA_FILE).exists():
            return None
        # The uploader may delete it at any moment, but only once the server has it.
        with contextlib.suppress(UndeterredError), _restoring(restored) as partial:
            shutil.copytree(own, partial, copy_function=os.link)
            if not own.exists():
                raise CheckpointNotFound(storage_id)
        return restored if restored.exists() else None

    def forget(self, storage_id: str) -> None:
        self._deleted.add(storage_id)

    def _download(self, row: "CheckpointRow") -> Path:
        messages.require_inside(row.uuid)
        messages.require_sound(row.files)
        folder, client = self._spool.restored / row.uuid, AttemptClient(self._spool)
        with file_lock(self._spool.root / "restoring.lock"):
            if not folder.exists():
                with _restoring(folder) as partial:
                    partial.mkdir()
                    for name, digest in row.files.items():
                        if name.endswith("/"):
                            (partial / name).mkdir(parents=True, exist_ok=True)
                        else:
                            (partial / name).parent.mkdir(parents=True, exist_ok=True)
                            client.download(row.uuid, name, digest, partial / name)
        return folder


@contextlib.contextmanager
def _restoring(folder: Path) -> Iterator[Path]:
    """Yield a path that becomes `folder`, unless another rank has made that first."""
    with writing_to(folder.parent):
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            with atomic_write(folder) as partial:
                yield partial
        except OSError:
            if not folder.exists():
                raise
