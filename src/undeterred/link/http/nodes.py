"""Receive a managed attempt on a node that shares no disk with the store, and see it off.

The node's agent calls both, and delivers in between. So a trial's own processes have no thread to
fork with and nothing to wait for as they exit, and it does not matter how they end.
"""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import msgspec

from undeterred.errors import UndeterredError
from undeterred.journal import records
from undeterred.journal.files import Journal
from undeterred.journal.spec import AttemptSpec
from undeterred.link.http import attempt_client, mirror, validation
from undeterred.link.http.attempt_client import AttemptClient, through_outage
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.upload_thread import UploadThread
from undeterred.storage import locations, snapshot
from undeterred.system import permissions
from undeterred.system.disk import file_lock, sync_path, writing_to
from undeterred.system.home import Home
from undeterred.system.processes import Process

# For code that no trial has asked for, and for what an agent could not deliver.
_KEPT_SECONDS = 7 * 24 * 3600


class _AgentsCourier(UploadThread):
    is_on_duty = True

    def _has_work(self) -> bool:
        return self.is_on_duty or not self._errands.empty()

    def deliver_the_rest(self) -> None:
        self.is_on_duty = False
        if trouble := self.catch_up(attempt_client.OUTAGE_SECONDS, with_folder=True):
            raise trouble


_couriers: dict[Path, _AgentsCourier] = {}
os.register_at_fork(after_in_child=_couriers.clear)


def arrive(spec: AttemptSpec) -> AttemptSpec:
    """Return the spec for this node's processes, once its code is in the node's spool."""
    spool = Home.for_node(spec.placement.node if spec.placement else 0)
    permissions.create(spool)
    spec = msgspec.structs.replace(spec, home=str(spool.root))
    outbox = AttemptSpool.of(spec)
    courier = _AgentsCourier(outbox)
    with file_lock(spool.root / "arrival.lock"), writing_to(spool.root):
        _clear_leftovers(spool)
        if spec.snapshot:
            _fetch_code(courier.dispatch.sender, spool, spec.snapshot)
        outbox.write("agent", Process.current())
        for folder in (spool.journals, spec.folder, spec.trial_folder):
            folder.mkdir(exist_ok=True)
    if spec.number > 1 and outbox.is_mirrored:
        through_outage(lambda: mirror.restore_model_dir(outbox, courier.dispatch.sender))
    _couriers.setdefault(outbox.root, courier).wake()
    if locations.is_url(spec.storage):
        return spec
    return msgspec.structs.replace(spec, storage=str(outbox.checkpoints.relative_to(spool.root)))


def depart(spec: AttemptSpec, last: records.Record | None = None) -> None:
    """Deliver what the attempt's processes have left. `spec` is the one that `arrive` returned.

    `last` is a record that must reach the store only after all else has.
    """
    outbox = AttemptSpool.of(spec)
    courier = _couriers.pop(outbox.root, None) or _AgentsCourier(outbox)
    try:
        through_outage(courier.deliver_the_rest)
        if last is not None:
            with contextlib.closing(Journal(outbox.spool.journals, spec.uuid)) as journal:
                journal.append(last)
            through_outage(courier.deliver_the_rest)
    except UndeterredError as trouble:
        raise UndeterredError(
            f"Not all of trial {spec.trial_id}'s results were delivered. {trouble} The rest is in "
            f"{outbox.spool.root} on {Process.current().host}."
        ) from trouble
    outbox.remove()


def _fetch_code(sender: AttemptClient, spool: Home, name: str) -> None:
    archive = snapshot.archive(spool, name)
    if not archive.exists():
        spool.snapshots.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=spool.snapshots) as scratch:
            partial = Path(scratch, "new")
            through_outage(lambda: sender.fetch("/code", partial))
            validation.require_snapshot(partial, name)
            sync_path(partial)
            partial.replace(archive)
    archive.touch()


def _clear_leftovers(spool: Home) -> None:
    long_ago = time.time() - _KEPT_SECONDS
    for outbox in AttemptSpool.all_in(spool):
        with contextlib.suppress(FileNotFoundError):  # Its agent is departing.
            agent = outbox.read("agent", Process)
            if outbox.root.stat().st_mtime < long_ago and not (agent and agent.may_be_alive()):
                outbox.remove()
    if not AttemptSpool.all_in(spool):  # A trial may unpack its code again at any time.
        for archive in spool.snapshots.glob("*.tar.gz"):
            if archive.stat().st_mtime < long_ago:
                snapshot.remove(spool, archive.name.removesuffix(".tar.gz"))
