"""Set up and tear down a managed attempt's spool, on a node that shares no disk with the store.

The node's agent calls both, and delivers in between. So a trial's own processes have no thread to
fork with and nothing to wait for as they exit, and it does not matter how they end.
"""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from undeterred.errors import UndeterredError
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.spec import AttemptSpec
from undeterred.link.http import connection, messages, upload
from undeterred.link.http.connection import AttemptClient, through_outage
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.upload import UploadThread
from undeterred.storage import locations, snapshot
from undeterred.system import permissions
from undeterred.system.disk import atomic_write, file_lock, writing_to
from undeterred.system.home import Home
from undeterred.system.processes import Process

# For code that no trial has asked for, and for what an agent could not deliver.
_KEPT_SECONDS = 7 * 24 * 3600


class _AgentUploadThread(UploadThread):
    """Delivers for a trial's processes, from `arrive` until `depart`."""

    is_on_duty = True

    def _has_work(self) -> bool:
        return self.is_on_duty or not self._flushes.empty()

    def deliver_the_rest(self) -> None:
        self.is_on_duty = False
        self.flush(connection.OUTAGE_SECONDS, with_folder=True)


_threads: dict[Path, _AgentUploadThread] = {}
os.register_at_fork(after_in_child=_threads.clear)


def arrive(spec: AttemptSpec) -> AttemptSpec:
    """Return the spec for this node's processes, once its code is in the node's spool."""
    home = Home.for_node(spec.placement.node if spec.placement else 0)
    permissions.create(home)
    spec = msgspec.structs.replace(spec, home=str(home.root))
    spool = AttemptSpool.of(spec)
    thread = _AgentUploadThread(spool)
    with file_lock(home.root / "arrival.lock"), writing_to(home.root):
        _clear_leftovers(home)
        if spec.snapshot:
            _fetch_code(thread.uploader.client, home, spec.snapshot)
        spool.write("agent", Process.current())
        for folder in (home.journals, spec.folder, spec.trial_folder):
            folder.mkdir(exist_ok=True)
    if spec.number > 1 and spool.is_mirrored:
        through_outage(lambda: upload.restore_model_dir(spool, thread.uploader.client))
    _threads.setdefault(spool.root, thread).wake()
    if locations.is_url(spec.storage):
        return spec
    return msgspec.structs.replace(spec, storage=str(spool.checkpoints.relative_to(home.root)))


def depart(spec: AttemptSpec, last: records.Record | None = None) -> None:
    """Deliver what the attempt's processes have left. `spec` is the one that `arrive` returned.

    `last` is a record that must reach the store only after all else has.
    """
    spool = AttemptSpool.of(spec)
    thread = _threads.pop(spool.root, None) or _AgentUploadThread(spool)
    try:
        through_outage(thread.deliver_the_rest)
        if last is not None:
            with contextlib.closing(Journal(spool.home.journals, spec.uuid)) as journal:
                journal.append(last)
            through_outage(thread.deliver_the_rest)
    except UndeterredError as error:
        raise UndeterredError(
            f"Not all of trial {spec.trial_id}'s results were delivered. {error} The rest is in "
            f"{spool.home.root} on {Process.current().host}."
        ) from error
    spool.remove()


def _fetch_code(client: AttemptClient, home: Home, name: str) -> None:
    archive = snapshot.archive(home, name)
    if not archive.exists():
        home.snapshots.mkdir(exist_ok=True)
        with atomic_write(archive, sync=True) as partial:
            through_outage(lambda: client.fetch("/code", partial))
            messages.require_snapshot(partial, name)
    archive.touch()


def _clear_leftovers(home: Home) -> None:
    long_ago = time.time() - _KEPT_SECONDS
    for spool in AttemptSpool.all_in(home):
        with contextlib.suppress(FileNotFoundError):  # Its agent is departing.
            agent = spool.read("agent", Process)
            if spool.root.stat().st_mtime < long_ago and not (agent and agent.may_be_alive()):
                spool.remove()
    if not AttemptSpool.all_in(home):  # A trial may unpack its code again at any time.
        for archive in home.snapshots.glob("*.tar.gz"):
            if archive.stat().st_mtime < long_ago:
                snapshot.remove(home, archive.name.removesuffix(".tar.gz"))
