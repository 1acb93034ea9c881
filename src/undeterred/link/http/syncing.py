"""Deliver what earlier runs have left in a spool."""

import contextlib

import msgspec

from undeterred.errors import ServerUnreachable, UndeterredError
from undeterred.link.handler import AttemptUnknown
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.upload import Uploader
from undeterred.system.disk import file_lock
from undeterred.system.home import Home

_LOCK = "sync.lock"


class Delivery(msgspec.Struct, frozen=True):
    """What became of one run. With no `error`, the server has all that it has written so far."""

    attempt: str
    name: str | None
    trial_id: int | None
    bytes: int
    running: bool
    error: str | None
    discarded: bool


def waiting(home: Home) -> list[AttemptSpool]:
    """Return the runs that have ended or gone, and are not yet wholly delivered."""
    undelivered = (spool for spool in AttemptSpool.all_in(home) if not spool.is_delivered())
    return [spool for spool in undelivered if not _is_running(spool)]


def sync(home: Home, *, discard_unknown: bool = False) -> list[Delivery]:
    """Deliver every run, even one that is still running, as it may lack a good token."""
    deliveries: list[Delivery] = []
    unreachable = None
    with file_lock(home.root / _LOCK):
        for spool in AttemptSpool.all_in(home):
            start, uploader = spool.start_request, Uploader(spool)
            was_delivered, is_running = spool.is_delivered(), _is_running(spool)
            error: UndeterredError | None = unreachable
            try:
                if error is None:
                    _deliver(uploader)
            except UndeterredError as failure:
                error = failure
                unreachable = error if isinstance(error, ServerUnreachable) else None
            if discarded := discard_unknown and isinstance(error, AttemptUnknown):
                spool.remove()
            if not was_delivered:
                begun = spool.begun
                deliveries.append(
                    Delivery(
                        attempt=spool.uuid,
                        name=start.config["name"] if start else None,
                        trial_id=uploader.trial_id or (begun.trial_id if begun else None),
                        bytes=uploader.delivered_bytes,
                        running=is_running,
                        error=str(error) if error else None,
                        discarded=discarded,
                    )
                )
    return deliveries


def sweep(home: Home) -> None:
    """Deliver quietly for the runs that have gone, unless another process is at it."""
    with contextlib.suppress(UndeterredError), file_lock(home.root / _LOCK, wait=False) as is_ours:
        for spool in AttemptSpool.all_in(home) if is_ours else []:
            if spool.is_abandoned() or not spool.root.exists():
                try:
                    _deliver(Uploader(spool))
                except ServerUnreachable:
                    return
                except UndeterredError:
                    continue  # `sync` will tell.


def _deliver(uploader: Uploader) -> None:
    spool = uploader.spool
    is_abandoned = spool.is_abandoned()
    uploader.deliver()
    if is_abandoned and spool.is_delivered():
        spool.remove()


def _is_running(spool: AttemptSpool) -> bool:
    if spool.has("beginning"):
        return spool.finish_request() is None
    with contextlib.suppress(FileNotFoundError):
        return any(not (f.is_closed() or f.writer_has_gone()) for f in spool.journals())
    return True
