"""Begin and end the attempt of a plain script whose store a server holds."""

import atexit
import contextlib
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from undeterred.errors import (
    ForbiddenException,
    StorageError,
    UnauthenticatedException,
    UndeterredError,
)
from undeterred.store.home import Home
from undeterred.store.intake.records import Outcome
from undeterred.store.processes import heartbeat
from undeterred.store.processes.liveness import Process
from undeterred.store.remote import syncing
from undeterred.store.remote.courier import Courier
from undeterred.store.remote.messages import Beginning, Ending
from undeterred.store.remote.outbox import Outbox
from undeterred.store.spec import AttemptSpec

# How long a new run waits for its id, and how long its exit waits for other runs' leftovers.
_BRIEF_SECONDS = 3.0
_NOT_NOW = (StorageError, UnauthenticatedException, ForbiddenException)


def begin(
    spool: Home,
    config: Mapping[str, Any],
    hparams: Mapping[str, Any],
    save_code: Callable[[Home], str | None],
    **identity: Any,
) -> AttemptSpec:
    """A new run begins whether or not the server answers. Only the server can continue one."""
    outbox = Outbox(spool, str(uuid.uuid4()))
    beginning = Beginning(
        process=Process.current(),
        time=time.time(),
        stamp=time.monotonic_ns(),
        config=dict(config),
        hparams=dict(hparams),
        seed=secrets.randbits(31),
        snapshot=save_code(outbox.code),
        **identity,
    )
    if beginning.may_continue:
        syncing.sync(spool)  # What the earlier attempt left would otherwise come too late to show.
    outbox.write("beginning", beginning)
    courier = Courier.of(outbox)
    try:
        begun = _continued(courier) if beginning.may_continue else _begun_if_possible(courier)
    except BaseException:
        courier.hand_over()
        outbox.remove()
        raise
    courier.wake()
    heartbeat.start(outbox.uuid, lambda: _beat(outbox, courier))
    _sweep_in_background(spool)
    return msgspec.structs.replace(
        begun or _provisional(outbox.uuid, beginning),
        home=str(spool.root),
        server=spool.url,
        storage=str(outbox.checkpoints.relative_to(spool.root)),
    )


def end(
    spool: Home,
    attempt_uuid: str,
    outcome: Outcome,
    error: str | None,
    patience: float | None = None,
) -> None:
    outbox = Outbox(spool, attempt_uuid)
    outbox.write("ending", Ending(outcome, error, time.time()))
    courier = Courier.of(outbox)
    courier.clears_up = True
    courier.finish(patience)


def hand_over(spool: Home, attempt_uuid: str) -> None:
    """Another process will end the attempt, and wait for the server in place of this one."""
    Courier.of(Outbox(spool, attempt_uuid)).hand_over()


def _continued(courier: Courier) -> AttemptSpec | None:
    try:
        return courier.dispatch.begin()
    except _NOT_NOW as trouble:
        raise UndeterredError(
            f"A run cannot be continued without its server, which knows where it stopped. {trouble}"
        ) from None


def _begun_if_possible(courier: Courier) -> AttemptSpec | None:
    try:
        return courier.dispatch.begin(timeout=_BRIEF_SECONDS)
    except _NOT_NOW as trouble:
        courier.note(trouble)
        return None


def _provisional(attempt_uuid: str, beginning: Beginning) -> AttemptSpec:
    return AttemptSpec(
        home="",
        experiment_id=0,
        trial_id=0,
        uuid=attempt_uuid,
        number=1,
        managed=False,
        seed=beginning.seed,
        hparams=beginning.hparams,
        config=beginning.config,
        snapshot=beginning.snapshot,
    )


def _beat(outbox: Outbox, courier: Courier) -> None:
    outbox.show_life()
    courier.dispatch.sender.renew_lease(heartbeat.BEAT_SECONDS)


def _sweep_in_background(spool: Home) -> None:
    sweeper = threading.Thread(
        target=syncing.sweep, args=[spool], name="undeterred-sweep", daemon=True
    )
    with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
        sweeper.start()
        atexit.register(sweeper.join, _BRIEF_SECONDS)
