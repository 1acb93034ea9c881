"""Deliver what earlier runs have left in a spool."""

import contextlib

import msgspec

from undeterred.errors import ServerUnreachable, UndeterredError
from undeterred.link.http.messages import AttemptUnknown
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.uploader import Uploader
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


def waiting(spool: Home) -> list[AttemptSpool]:
    """The runs that the server does not have the whole of, and that have ended or gone."""
    undelivered = (outbox for outbox in AttemptSpool.all_in(spool) if not outbox.is_delivered())
    return [outbox for outbox in undelivered if not _is_running(outbox)]


def sync(spool: Home, *, discard_unknown: bool = False) -> list[Delivery]:
    """Those that are running too: they may lack a good token."""
    deliveries: list[Delivery] = []
    unreachable = None
    with file_lock(spool.root / _LOCK):
        for outbox in AttemptSpool.all_in(spool):
            beginning, dispatch = outbox.beginning, Uploader(outbox)
            was_delivered, is_running = outbox.is_delivered(), _is_running(outbox)
            trouble: UndeterredError | None = unreachable
            try:
                if trouble is None:
                    _deliver(dispatch)
            except UndeterredError as error:
                trouble = error
                unreachable = error if isinstance(error, ServerUnreachable) else None
            if discarded := discard_unknown and isinstance(trouble, AttemptUnknown):
                outbox.remove()
            if not was_delivered:
                begun = outbox.begun
                deliveries.append(
                    Delivery(
                        attempt=outbox.uuid,
                        name=beginning.config["name"] if beginning else None,
                        trial_id=dispatch.trial_id or (begun.trial_id if begun else None),
                        bytes=dispatch.delivered_bytes,
                        running=is_running,
                        error=str(trouble) if trouble else None,
                        discarded=discarded,
                    )
                )
    return deliveries


def sweep(spool: Home) -> None:
    """Deliver quietly for the runs that have gone, unless another process is at it."""
    with contextlib.suppress(UndeterredError), file_lock(spool.root / _LOCK, wait=False) as is_ours:
        for outbox in AttemptSpool.all_in(spool) if is_ours else []:
            if outbox.is_abandoned() or not outbox.root.exists():
                try:
                    _deliver(Uploader(outbox))
                except ServerUnreachable:
                    return
                except UndeterredError:
                    continue  # `sync` will tell.


def _deliver(dispatch: Uploader) -> None:
    outbox = dispatch.outbox
    is_abandoned = outbox.is_abandoned()
    dispatch.deliver()
    if is_abandoned and outbox.is_delivered():
        outbox.remove()


def _is_running(outbox: AttemptSpool) -> bool:
    if outbox.has("beginning"):
        return outbox.ending() is None
    with contextlib.suppress(FileNotFoundError):
        return any(not (f.is_closed() or f.writer_has_gone()) for f in outbox.journals())
    return True
