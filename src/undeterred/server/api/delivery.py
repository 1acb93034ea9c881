"""What runs on other hosts send and ask. Bodies are the MessagePack of `store.remote.messages`."""

import contextlib
import functools
from collections.abc import AsyncIterator
from pathlib import PurePosixPath
from typing import Annotated, Any

import anyio
import anyio.to_thread
import fastapi
import msgspec
from fastapi.concurrency import contextmanager_in_threadpool
from starlette.responses import Response, StreamingResponse

from undeterred.catalog.entities.users import Role
from undeterred.catalog.results.folders import CheckpointFolder, ModelFolder
from undeterred.catalog.runs.tokens import AttemptToken
from undeterred.catalog.store import Store
from undeterred.errors import CheckpointNotFound
from undeterred.journal.backlog import Slice
from undeterred.journal.records import FileDigest
from undeterred.link.http import messages
from undeterred.link.http.messages import decoded
from undeterred.server import downloads, responses
from undeterred.server.receiving.receiver import Receiver
from undeterred.server.routing import AnyCaller, Routes, TrueStore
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


def _reception(store: TrueStore, caller: AnyCaller, attempt: str) -> Receiver:
    return Receiver(store, attempt, caller)


def _seen_by(caller: AnyCaller, own: Receiver, checkpoint: str = "") -> Store:
    """A managed trial gets things as they are stored, and a script only its own checkpoints."""
    is_own = checkpoint and own.store.checkpoints.get(checkpoint).trial_id == own.trial_id
    return own.store if is_own or isinstance(caller, AttemptToken) else own.store.masked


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


Own = Annotated[Receiver, fastapi.Depends(_reception)]
Body = Annotated[bytes, fastapi.Depends(_body)]


@routes.add("POST", f"{ATTEMPT}/journals/{{writer}}", max_bytes=_MAX_JOURNAL_BYTES)
async def deliver_journal(
    request: fastapi.Request,
    own: Own,
    writer: Annotated[str, fastapi.Path(pattern="^[0-9a-f]{32}$")],
    file_start: _Position,
    start: _Position,
    body: Body,
    lost: Annotated[list[str] | None, fastapi.Query()] = None,
) -> Response:
    """Raw bytes of a writer's stream, from `start`. Those that came before are passed over."""
    return await _take(request, own, [Slice(writer, file_start, start, body)], lost)


@routes.add("POST", f"{ATTEMPT}/journals", max_bytes=_MAX_JOURNAL_BYTES)
async def deliver_journals(
    request: fastapi.Request,
    own: Own,
    body: Body,
    lost: Annotated[list[str] | None, fastapi.Query()] = None,
) -> Response:
    """Slices of several writers' streams, whose records are taken in the order of their stamps."""
    return await _take(request, own, decoded(body, list[Slice]), lost)


async def _take(
    request: fastapi.Request, own: Receiver, slices: list[Slice], lost: list[str] | None
) -> Response:
    take = functools.partial(own.take_journals, slices, lost or ())
    return packed(await anyio.to_thread.run_sync(take, limiter=request.app.state.ingesting))


@routes.add("PUT", f"{ATTEMPT}/files/{{sha256}}", max_bytes=_MAX_FILE_BYTES)
async def upload_file(
    request: fastapi.Request, own: Own, sha256: str, size: _Position, executable: bool = False
) -> None:
    """A file that a later request will refer to by its hash."""
    # Entering and leaving wait for the disk too, as when half of a large file is deleted.
    receiving = own.incoming.receiving(FileDigest(size, sha256), executable)
    async with contextmanager_in_threadpool(receiving) as write:
        async for block in _blocks(request):
            await anyio.to_thread.run_sync(write, block)


@routes.add("POST", f"{ATTEMPT}/folder", max_bytes=MAX_MESSAGE_BYTES)
def change_trial_folder(own: Own, body: Body) -> Response:
    """Answers with the hashes of the files to upload first, if there are any."""
    return packed(own.take_folder(decoded(body, messages.FolderChanges)))


@routes.get(f"{ATTEMPT}/trial", Role.MEMBER)
def own_trial(own: Own, caller: AnyCaller) -> Response:
    return packed(_seen_by(caller, own).catalog.trial(own.trial_id))


@routes.get(f"{ATTEMPT}/code", Role.MEMBER)
def own_code(own: Own, caller: AnyCaller) -> Response:
    blocks = _seen_by(caller, own).files.read_code(own.experiment_id)
    return StreamingResponse(blocks, headers=responses.as_download("code.tar.gz"))


@routes.get(f"{ATTEMPT}/model-dir", Role.MEMBER)
def own_model_dir(own: Own) -> Response:
    """A tar of what the trial's earlier attempts left there."""
    files, folder = own.store.files, ModelFolder(own.trial_id)
    return downloads.download(files, folder, files.model_dir(own.trial_id), "", "model_dir")


@routes.post(f"{ATTEMPT}/verdict")
def await_verdict(own: Own) -> Response:
    """Whether a managed trial should stop, once its searcher has acted on its validations."""
    return packed(own.verdict())


@routes.get(f"{ATTEMPT}/last-steps", Role.MEMBER)
def own_last_steps(own: Own) -> Response:
    return packed(own.store.attempts.last_steps(own.trial_id))


@routes.get(f"{ATTEMPT}/step-counts", Role.MEMBER)
def own_step_counts(own: Own) -> Response:
    """Where the attempt's default steps stand."""
    return packed(own.step_counts())


@routes.get(f"{ATTEMPT}/best", Role.MEMBER)
def own_experiments_best(own: Own, without_repeats: bool = False) -> Response:
    """`without_repeats` leaves out the validations that the attempt is to do again."""
    return packed(own.best(without_repeats=without_repeats))


@routes.get(f"{ATTEMPT}/splits/{{trial_id}}", Role.MEMBER)
def splits_to_restore(own: Own, trial_id: int, checkpoint: str = "") -> Response:
    return packed(own.automatic_splits(trial_id, checkpoint))


@routes.get(f"{ATTEMPT}/checkpoints/{{uuid}}", Role.MEMBER)
def checkpoint_to_restore(own: Own, caller: AnyCaller, uuid: str) -> Response:
    store = _seen_by(caller, own, uuid)
    row = store.checkpoints.get(uuid)
    return packed(msgspec.structs.replace(row, files=store.files.digests(CheckpointFolder(uuid))))


@routes.add("DELETE", f"{ATTEMPT}/checkpoints/{{uuid}}")
def give_up_checkpoint(own: Own, uuid: str) -> None:
    own.delete_checkpoint(uuid)


@routes.get(f"{ATTEMPT}/checkpoints/{{uuid}}/file", Role.MEMBER)
def file_to_restore(own: Own, caller: AnyCaller, uuid: str, name: str) -> Response:
    file = _seen_by(caller, own, uuid).files.members(CheckpointFolder(uuid), [name])[name]
    if name.endswith("/"):
        raise CheckpointNotFound(f"Checkpoint {uuid} has no file {name!r}.")
    return downloads.one_file(file, PurePosixPath(name).name)
