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
from undeterred.link.http.upload import UploadThread
from undeterred.system import heartbeat, stop_signals
from undeterred.system.home import Home
from undeterred.system.processes import Process, command_for
from undeterred.system.threads import Background

# How long a new run waits for its id, and how long its exit waits for other runs' leftovers.
_BRIEF_SECONDS = 3.0
_SWEEP_SECONDS = 60
_NOT_NOW = (StorageError, UnauthenticatedException, ForbiddenException)


def begin(
    home: Home,
    config: Mapping[str, Any],
    hparams: Mapping[str, Any],
    save_code: Callable[[Home], str | None],
    **identity: Any,
) -> AttemptSpec:
    """Begin an attempt. A new run needs no answer from the server, but a continued one does."""
    spool = AttemptSpool(home, str(uuid.uuid4()))
    start = StartRequest(
        process=Process.current(),
        time=time.time(),
        stamp=time.monotonic_ns(),
        config=dict(config),
        hparams=dict(hparams),
        seed=random.SystemRandom().getrandbits(31),
        snapshot=save_code(spool.code),
        **identity,
    )
    if start.may_continue:
        syncing.sync(home)  # What the earlier attempt left would otherwise come too late to show.
    spool.write("beginning", start)
    thread = UploadThread.of(spool)
    try:
        begun = _continued(thread) if start.may_continue else _begun_if_possible(thread)
    except BaseException:
        thread.hand_over()
        spool.remove()
        raise
    thread.wake()
    heartbeat.start(spool.uuid, lambda: _beat(spool, thread))
    _sweep_in_background(home, int(time.monotonic() / _SWEEP_SECONDS))
    return msgspec.structs.replace(
        begun or _provisional(spool.uuid, start),
        home=str(home.root),
        server=home.url,
        storage=str(spool.checkpoints.relative_to(home.root)),
    )


def end(home: Home, attempt_uuid: str, outcome: Outcome, error: str | None) -> None:
    spool = AttemptSpool(home, attempt_uuid)
    spool.write("ending", FinishRequest(outcome, error, time.time()))
    thread = UploadThread.of(spool)
    thread.clears_up = True
    thread.finish()


def delete(home: Home, attempt_uuid: str) -> None:
    from undeterred.link.http import wire  # It brings NumPy.

    spool = AttemptSpool(home, attempt_uuid)
    begun = spool.begun
    spool.remove()
    if begun:
        Connection(str(home.url)).request(
            "POST",
            "/store/delete.experiment",
            content=wire.encode({"experiment_id": begun.experiment_id}),
            headers={"Content-Type": wire.MESSAGE, wire.VERSION_HEADER: __version__},
        )


def reopen(home: Home, attempt_uuid: str) -> None:
    spool = AttemptSpool(home, attempt_uuid)
    for note in ("ending", "ended"):
        (spool.root / note).unlink(missing_ok=True)
    UploadThread.of(spool).take_back()


@contextlib.contextmanager
def delivering_if_stopped(home: Home, attempt_uuid: str) -> Iterator[None]:
    """Keep a shell beside the script, to deliver what it leaves if a signal ends it at once."""
    notes = [stop_signals.note_path(home.root, attempt_uuid, n) for n in stop_signals.SIGNALS]
    is_stopped = " || ".join(shlex.join(["test", "-s", str(note)]) for note in notes)
    deliver = shlex.join(command_for(__name__, str(home.root), str(home.url)))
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


def hand_over(home: Home, attempt_uuid: str) -> None:
    """Leave it to another process to end the attempt and to wait for the server."""
    UploadThread.of(AttemptSpool(home, attempt_uuid)).hand_over()


def _continued(thread: UploadThread) -> AttemptSpec | None:
    try:
        return thread.uploader.begin()
    except _NOT_NOW as error:
        raise UndeterredError(
            f"A run cannot be continued without its server, which knows where it stopped. {error}"
        ) from None


def _begun_if_possible(thread: UploadThread) -> AttemptSpec | None:
    try:
        return thread.uploader.begin(timeout=_BRIEF_SECONDS)
    except _NOT_NOW as error:
        thread.note_error(error)
        return None


def _provisional(attempt_uuid: str, start: StartRequest) -> AttemptSpec:
    return AttemptSpec(
        home="",
        experiment_id=0,
        trial_id=0,
        uuid=attempt_uuid,
        number=1,
        managed=False,
        seed=start.seed,
        hparams=start.hparams,
        config=start.config,
        snapshot=start.snapshot,
    )


def _beat(spool: AttemptSpool, thread: UploadThread) -> None:
    spool.heartbeat()
    thread.uploader.client.renew_lease(heartbeat.BEAT_SECONDS)


@functools.lru_cache(maxsize=1)
def _sweep_in_background(home: Home, _period: int) -> None:
    """Sweep once in each period, since a sweep looks at every earlier run of this process too."""
    sweeper = Background("sweep", lambda: syncing.sweep(home))
    with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
        sweeper.start()
        atexit.register(sweeper.join, _BRIEF_SECONDS)
