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
from undeterred.store import permissions
from undeterred.store.home import Home
from undeterred.store.intake import records
from undeterred.store.intake.journal import Journal
from undeterred.store.places import locations, snapshot
from undeterred.store.places.disk import sync_path, writing_to
from undeterred.store.processes.liveness import Process
from undeterred.store.remote import admission, mirror, patience
from undeterred.store.remote.courier import Courier
from undeterred.store.remote.outbox import Outbox
from undeterred.store.remote.sender import Sender
from undeterred.store.remote.turns import turn
from undeterred.store.spec import AttemptSpec

# For code that no trial has asked for, and for what an agent could not deliver.
_KEPT_SECONDS = 7 * 24 * 3600


class _AgentsCourier(Courier):
    is_on_duty = True

    def _has_work(self) -> bool:
        return self.is_on_duty or not self._errands.empty()

    def deliver_the_rest(self) -> None:
        self.is_on_duty = False
        if trouble := self.catch_up(patience.SECONDS, with_folder=True):
            raise trouble


_couriers: dict[Path, _AgentsCourier] = {}
os.register_at_fork(after_in_child=_couriers.clear)


def arrive(spec: AttemptSpec) -> AttemptSpec:
    """Return the spec for this node's processes, once its code is in the node's spool."""
    spool = Home.for_node(spec.placement.node if spec.placement else 0)
    permissions.create(spool)
    spec = msgspec.structs.replace(spec, home=str(spool.root))
    outbox = Outbox.of(spec)
    courier = _AgentsCourier(outbox)
    with turn(spool.root / "arrival.lock"), writing_to(spool.root):
        _clear_leftovers(spool)
        if spec.snapshot:
            _fetch_code(courier.dispatch.sender, spool, spec.snapshot)
        outbox.write("agent", Process.current())
        for folder in (spool.journals, spec.folder, spec.trial_folder):
            folder.mkdir(exist_ok=True)
    if spec.number > 1 and outbox.is_mirrored:
        patience.patiently(lambda: mirror.restore_model_dir(outbox, courier.dispatch.sender))
    _couriers.setdefault(outbox.root, courier).wake()
    if locations.is_url(spec.storage):
        return spec
    return msgspec.structs.replace(spec, storage=str(outbox.checkpoints.relative_to(spool.root)))


def depart(spec: AttemptSpec, last: records.Record | None = None) -> None:
    """Deliver what the attempt's processes have left. `spec` is the one that `arrive` returned.

    `last` is a record that must reach the store only after all else has.
    """
    outbox = Outbox.of(spec)
    courier = _couriers.pop(outbox.root, None) or _AgentsCourier(outbox)
    try:
        patience.patiently(courier.deliver_the_rest)
        if last is not None:
            with contextlib.closing(Journal(outbox.spool.journals, spec.uuid)) as journal:
                journal.append(last)
            patience.patiently(courier.deliver_the_rest)
    except UndeterredError as trouble:
        raise UndeterredError(
            f"Not all of trial {spec.trial_id}'s results were delivered. {trouble} The rest is in "
            f"{outbox.spool.root} on {Process.current().host}."
        ) from trouble
    outbox.remove()


def _fetch_code(sender: Sender, spool: Home, name: str) -> None:
    archive = snapshot.archive(spool, name)
    if not archive.exists():
        spool.snapshots.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=spool.snapshots) as scratch:
            partial = Path(scratch, "new")
            patience.patiently(lambda: sender.fetch("/code", partial))
            admission.require_snapshot(partial, name)
            sync_path(partial)
            partial.replace(archive)
    archive.touch()


def _clear_leftovers(spool: Home) -> None:
    long_ago = time.time() - _KEPT_SECONDS
    for outbox in Outbox.all_in(spool):
        with contextlib.suppress(FileNotFoundError):  # Its agent is departing.
            agent = outbox.read("agent", Process)
            if outbox.root.stat().st_mtime < long_ago and not (agent and agent.may_be_alive()):
                outbox.remove()
    if not Outbox.all_in(spool):  # A trial may unpack its code again at any time.
        for archive in spool.snapshots.glob("*.tar.gz"):
            if archive.stat().st_mtime < long_ago:
                snapshot.remove(spool, archive.name.removesuffix(".tar.gz"))
