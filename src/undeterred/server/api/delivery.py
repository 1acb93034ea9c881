"""What runs on other hosts send and ask. Bodies are the MessagePack of `link.http.messages`."""

import contextlib
import functools
from collections.abc import AsyncIterator
from pathlib import PurePosixPath
from typing import Annotated, Any

import anyio
import anyio.to_thread
import fastapi
from fastapi.concurrency import contextmanager_in_threadpool
from starlette.responses import Response, StreamingResponse

from undeterred.catalog.entities.users import Role
from undeterred.catalog.results.folders import CheckpointFolder, ModelFolder
from undeterred.errors import CheckpointNotFound
from undeterred.journal.backlog import Slice
from undeterred.journal.records import FileDigest
from undeterred.link import handler, requests
from undeterred.link.http import messages
from undeterred.link.http.messages import decoded
from undeterred.server import downloads, responses
from undeterred.server.receiving import Receiver
from undeterred.server.routing import AnyCaller, Routes, UnmaskedStore
from undeterred.system import packing

routes = Routes("delivery", open_to_attempts=True)

ATTEMPT = "/attempts/{attempt}"
# A journal's file has 8 MiB and one record more, which may be an image or a dataset's ids.
_MAX_JOURNAL_BYTES = 2**29
MAX_MESSAGE_BYTES = 2**26
_MAX_FILE_BYTES = 2**50
_BLOCK_BYTES = 2**20
# The catalog has one writer at a time, so more would only take threads from those who read.
_INGESTING_THREADS = 3

_Position = Annotated[int, fastapi.Query(ge=0, lt=2**62)]


@contextlib.asynccontextmanager
async def _listening(app: fastapi.FastAPI) -> AsyncIterator[None]:
    app.state.ingesting = anyio.CapacityLimiter(_INGESTING_THREADS)
    yield


routes.router.lifespan_context = _listening


def _attempt(store: UnmaskedStore, token: AnyCaller, attempt: str) -> handler.Caller:
    return handler.authorize(store, attempt, token)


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


def packed(value: Any) -> Response:
    return Response(packing.encode(value), media_type=messages.MEDIA_TYPE)


Own = Annotated[handler.Caller, fastapi.Depends(_attempt)]
Body = Annotated[bytes, fastapi.Depends(_body)]


@routes.post(f"{ATTEMPT}/requests")
def answer_request(own: Own, body: Body) -> Response:
    """Answer any of the requests in `link.requests`."""
    return packed(handler.handle(own, decoded(body, requests.any_request())))


@routes.add("POST", f"{ATTEMPT}/journals", max_bytes=_MAX_JOURNAL_BYTES)
async def deliver_journals(
    request: fastapi.Request,
    own: Own,
    body: Body,
    lost: Annotated[list[str] | None, fastapi.Query()] = None,
) -> Response:
    """Take slices of writers' streams. Bytes that came before are passed over."""
    take = functools.partial(Receiver(own).take_journals, decoded(body, list[Slice]), lost or ())
    return packed(await anyio.to_thread.run_sync(take, limiter=request.app.state.ingesting))


@routes.add("PUT", f"{ATTEMPT}/files/{{sha256}}", max_bytes=_MAX_FILE_BYTES)
async def upload_file(
    request: fastapi.Request, own: Own, sha256: str, size: _Position, executable: bool = False
) -> None:
    """Take a file that a later request will refer to by its hash."""
    # Entering and leaving wait for the disk too, as when half of a large file is deleted.
    receiving = Receiver(own).incoming.receiving(FileDigest(size, sha256), executable)
    async with contextmanager_in_threadpool(receiving) as write:
        async for block in _blocks(request):
            await anyio.to_thread.run_sync(write, block)


@routes.add("POST", f"{ATTEMPT}/folder", max_bytes=MAX_MESSAGE_BYTES)
def change_trial_folder(own: Own, body: Body) -> Response:
    """Change the trial's folder, or answer with the hashes of the files to upload first."""
    return packed(Receiver(own).take_folder(decoded(body, messages.FolderChanges)))


@routes.get(f"{ATTEMPT}/code", Role.MEMBER)
def own_code(own: Own) -> Response:
    blocks = own.visible_store().files.read_code(own.experiment_id)
    return StreamingResponse(blocks, headers=responses.as_download("code.tar.gz"))


@routes.get(f"{ATTEMPT}/model-dir", Role.MEMBER)
def own_model_dir(own: Own) -> Response:
    """Send a tar of what the trial's earlier attempts left there."""
    files, folder = own.store().files, ModelFolder(own.trial_id)
    return downloads.download(files, folder, files.model_dir(own.trial_id), "", "model_dir")


@routes.get(f"{ATTEMPT}/checkpoints/{{uuid}}/file", Role.MEMBER)
def file_to_restore(own: Own, uuid: str, name: str) -> Response:
    file = own.visible_store(uuid).files.members(CheckpointFolder(uuid), [name])[name]
    if name.endswith("/"):
        raise CheckpointNotFound(f"Checkpoint {uuid} has no file {name!r}.")
    return downloads.one_file(file, PurePosixPath(name).name)
