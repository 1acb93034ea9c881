"""What runs on other hosts send and ask. Bodies are the MessagePack of `store.remote.messages`."""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Annotated, Any

import anyio
import anyio.to_thread
import fastapi
import msgspec
from fastapi.concurrency import contextmanager_in_threadpool
from starlette.responses import FileResponse, Response

from undeterred.errors import CheckpointNotFound
from undeterred.server import responses
from undeterred.server.routing import Caller, Routes, StoreAsItIs
from undeterred.store.folders import CheckpointFolder
from undeterred.store.records import FileDigest
from undeterred.store.remote import messages, reception
from undeterred.store.remote.messages import decoded
from undeterred.store.remote.reception import Reception
from undeterred.store.users import Role

routes = Routes("delivery")

_ATTEMPT = "/attempts/{attempt}"
# A journal's file has 8 MiB and one record more, which may be an image or a dataset's ids.
_MAX_JOURNAL_BYTES = 2**29
_MAX_MESSAGE_BYTES = 2**26
_MAX_FILE_BYTES = 2**50
_BLOCK_BYTES = 2**20
# The catalog has one writer at a time, so more would only take threads from those who read.
_INGESTING_THREADS = 3

_Position = Annotated[int, fastapi.Query(ge=0, lt=2**62)]


@contextlib.asynccontextmanager
async def _listening(app: fastapi.FastAPI) -> AsyncIterator[None]:
    app.state.ingesting = anyio.CapacityLimiter(_INGESTING_THREADS)
    reception.start_listening(app.state.store)
    yield


routes.router.lifespan_context = _listening


def _reception(store: StoreAsItIs, caller: Caller, attempt: str) -> Reception:
    return Reception(store, attempt, caller)


async def _body(request: fastapi.Request) -> bytes:
    return b"".join([block async for block in _blocks(request)])


async def _blocks(request: fastapi.Request) -> AsyncIterator[bytes]:
    gathered = bytearray()
    async for piece in request.stream():
        gathered += piece
        if len(gathered) >= _BLOCK_BYTES:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)


def _packed(value: Any) -> Response:
    return Response(msgspec.msgpack.encode(value), media_type=messages.MEDIA_TYPE)


_Own = Annotated[Reception, fastapi.Depends(_reception)]
_Body = Annotated[bytes, fastapi.Depends(_body)]


@routes.add("PUT", _ATTEMPT, max_bytes=_MAX_MESSAGE_BYTES)
def begin_attempt(store: StoreAsItIs, caller: Caller, attempt: str, body: _Body) -> Response:
    """Begin a script's attempt under a UUID of its choosing. Asking again changes nothing."""
    return _packed(reception.begin(store, attempt, caller, decoded(body, messages.Beginning)))


@routes.post(f"{_ATTEMPT}/lease")
def renew_lease(own: _Own) -> None:
    own.renew_lease()


@routes.add("POST", f"{_ATTEMPT}/ending", max_bytes=_MAX_MESSAGE_BYTES)
def end_attempt(own: _Own, body: _Body) -> None:
    own.end(decoded(body, messages.Ending))


@routes.add("POST", f"{_ATTEMPT}/journals/{{writer}}", max_bytes=_MAX_JOURNAL_BYTES)
async def deliver_journal(
    request: fastapi.Request,
    own: _Own,
    writer: Annotated[str, fastapi.Path(pattern="^[0-9a-f]{32}$")],
    file_start: _Position,
    start: _Position,
    body: _Body,
    lost: Annotated[list[str] | None, fastapi.Query()] = None,
) -> Response:
    """Raw bytes of a writer's stream, from `start`. Those that came before are passed over."""
    take = functools.partial(own.take_journal, writer, file_start, start, body, lost or ())
    return _packed(await anyio.to_thread.run_sync(take, limiter=request.app.state.ingesting))


@routes.add("PUT", f"{_ATTEMPT}/files/{{sha256}}", max_bytes=_MAX_FILE_BYTES)
async def upload_file(
    request: fastapi.Request, own: _Own, sha256: str, size: _Position, executable: bool = False
) -> None:
    """A file that a later request will refer to by its hash."""
    # Entering and leaving wait for the disk too, as when half of a large file is deleted.
    receiving = own.incoming.receiving(FileDigest(size, sha256), executable)
    async with contextmanager_in_threadpool(receiving) as write:
        async for block in _blocks(request):
            await anyio.to_thread.run_sync(write, block)


@routes.add("POST", f"{_ATTEMPT}/folder", max_bytes=_MAX_MESSAGE_BYTES)
def change_trial_folder(own: _Own, body: _Body) -> Response:
    """Answers with the hashes of the files to upload first, if there are any."""
    return _packed(own.take_folder(decoded(body, messages.FolderChanges)))


@routes.post(f"{_ATTEMPT}/code/{{snapshot}}")
def keep_code(own: _Own, snapshot: str, body: _Body) -> Response:
    """Answers with the archive's hash, if it must be uploaded first."""
    return _packed(own.take_code(decoded(body, FileDigest), snapshot))


@routes.get(f"{_ATTEMPT}/trial", Role.MEMBER)
def own_trial(own: _Own) -> Response:
    return _packed(own.store.catalog.trial(own.trial_id))


@routes.get(f"{_ATTEMPT}/last-steps", Role.MEMBER)
def own_last_steps(own: _Own) -> Response:
    return _packed(own.store.attempts.last_steps(own.trial_id))


@routes.get(f"{_ATTEMPT}/best", Role.MEMBER)
def own_experiments_best(own: _Own) -> Response:
    return _packed(own.store.results.best_validation(own.experiment_id))


@routes.get(f"{_ATTEMPT}/splits/{{trial_id}}", Role.MEMBER)
def splits_to_restore(own: _Own, trial_id: int) -> Response:
    trial = own.store.catalog.trial(trial_id)
    return _packed(own.store.results.splits(trial.id, only_automatic=True))


@routes.get(f"{_ATTEMPT}/checkpoints/{{uuid}}", Role.MEMBER)
def checkpoint_to_restore(own: _Own, uuid: str) -> Response:
    return _packed(own.store.checkpoints.get(uuid))


@routes.get(f"{_ATTEMPT}/checkpoints/{{uuid}}/file", Role.MEMBER)
def file_to_restore(own: _Own, uuid: str, name: str) -> Response:
    path = own.store.files.paths(CheckpointFolder(uuid), [name])[name]
    if not path.is_file():
        raise CheckpointNotFound(f"Checkpoint {uuid} has no file {name!r}.")
    return FileResponse(path, headers=responses.as_download(path.name))
