"""Begin and end the attempt of a plain script whose store a server holds."""

import atexit
import contextlib
import functools
import os
import random
import shlex
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from undeterred._version import __version__
from undeterred.errors import (
    ForbiddenException,
    StorageError,
    UnauthenticatedException,
    UndeterredError,
)
from undeterred.journal.records import Outcome
from undeterred.journal.spec import AttemptSpec
from undeterred.link.http import syncing
from undeterred.link.http.connection import Connection
from undeterred.link.http.messages import FinishRequest, StartRequest
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.http.upload_thread import UploadThread
from undeterred.system import heartbeat, stop_signals
from undeterred.system.home import Home
from undeterred.system.processes import Process, command_for
from undeterred.system.threads import Background

# How long a new run waits for its id, and how long its exit waits for other runs' leftovers.
_BRIEF_SECONDS = 3.0
_SWEEP_SECONDS = 60
_NOT_NOW = (StorageError, UnauthenticatedException, ForbiddenException)


def begin(
    spool: Home,
    config: Mapping[str, Any],
    hparams: Mapping[str, Any],
    save_code: Callable[[Home], str | None],
    **identity: Any,
) -> AttemptSpec:
    """A new run begins whether or not the server answers. Only the server can continue one."""
    outbox = AttemptSpool(spool, str(uuid.uuid4()))
    beginning = StartRequest(
        process=Process.current(),
        time=time.time(),
        stamp=time.monotonic_ns(),
        config=dict(config),
        hparams=dict(hparams),
        seed=random.SystemRandom().getrandbits(31),
        snapshot=save_code(outbox.code),
        **identity,
    )
    if beginning.may_continue:
        syncing.sync(spool)  # What the earlier attempt left would otherwise come too late to show.
    outbox.write("beginning", beginning)
    courier = UploadThread.of(outbox)
    try:
        begun = _continued(courier) if beginning.may_continue else _begun_if_possible(courier)
    except BaseException:
        courier.hand_over()
        outbox.remove()
        raise
    courier.wake()
    heartbeat.start(outbox.uuid, lambda: _beat(outbox, courier))
    _sweep_in_background(spool, int(time.monotonic() / _SWEEP_SECONDS))
    return msgspec.structs.replace(
        begun or _provisional(outbox.uuid, beginning),
        home=str(spool.root),
        server=spool.url,
        storage=str(outbox.checkpoints.relative_to(spool.root)),
    )


def end(spool: Home, attempt_uuid: str, outcome: Outcome, error: str | None) -> None:
    outbox = AttemptSpool(spool, attempt_uuid)
    outbox.write("ending", FinishRequest(outcome, error, time.time()))
    courier = UploadThread.of(outbox)
    courier.clears_up = True
    courier.finish()


def delete(spool: Home, attempt_uuid: str) -> None:
    from undeterred.link.http import wire  # It brings NumPy.

    outbox = AttemptSpool(spool, attempt_uuid)
    begun = outbox.begun
    outbox.remove()
    if begun:
        Connection(str(spool.url)).request(
            "POST",
            "/store/delete.experiment",
            content=wire.encode({"experiment_id": begun.experiment_id}),
            headers={"Content-Type": wire.MESSAGE, wire.VERSION_HEADER: __version__},
        )


def reopen(spool: Home, attempt_uuid: str) -> None:
    outbox = AttemptSpool(spool, attempt_uuid)
    for note in ("ending", "ended"):
        (outbox.root / note).unlink(missing_ok=True)
    UploadThread.of(outbox).take_back()


@contextlib.contextmanager
def delivering_if_stopped(spool: Home, attempt_uuid: str) -> Iterator[None]:
    """A signal ends the script at once, so a shell waits beside it to deliver what it leaves."""
    notes = [stop_signals.note_path(spool.root, attempt_uuid, n) for n in stop_signals.SIGNALS]
    is_stopped = " || ".join(shlex.join(["test", "-s", str(note)]) for note in notes)
    deliver = shlex.join(command_for(__name__, str(spool.root), str(spool.url)))
    # In the background it is no child of the script, which may wait for all of those.
    wait = f"trap '' TERM HUP; exec 3<&0; (read _ <&3; {is_stopped} && exec {deliver}) &"
    reading, writing = os.pipe()
    with os.fdopen(writing, "wb"):
        with os.fdopen(reading, "rb") as pipe, contextlib.suppress(OSError):
            quiet = subprocess.DEVNULL
            subprocess.call(wait, shell=True, stdin=pipe, stdout=quiet, start_new_session=True)
        yield


def main(root: str, url: str) -> None:
    syncing.sweep(Home(Path(root), url))


def hand_over(spool: Home, attempt_uuid: str) -> None:
    """Another process will end the attempt, and wait for the server in place of this one."""
    UploadThread.of(AttemptSpool(spool, attempt_uuid)).hand_over()


def _continued(courier: UploadThread) -> AttemptSpec | None:
    try:
        return courier.dispatch.begin()
    except _NOT_NOW as trouble:
        raise UndeterredError(
            f"A run cannot be continued without its server, which knows where it stopped. {trouble}"
        ) from None


def _begun_if_possible(courier: UploadThread) -> AttemptSpec | None:
    try:
        return courier.dispatch.begin(timeout=_BRIEF_SECONDS)
    except _NOT_NOW as trouble:
        courier.note(trouble)
        return None


def _provisional(attempt_uuid: str, beginning: StartRequest) -> AttemptSpec:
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


def _beat(outbox: AttemptSpool, courier: UploadThread) -> None:
    outbox.show_life()
    courier.dispatch.sender.renew_lease(heartbeat.BEAT_SECONDS)


@functools.lru_cache(maxsize=1)
def _sweep_in_background(spool: Home, _period: int) -> None:
    """Once in each period, since a sweep looks at every earlier run of this process too."""
    sweeper = Background("sweep", lambda: syncing.sweep(spool))
    with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
        sweeper.start()
        atexit.register(sweeper.join, _BRIEF_SECONDS)
