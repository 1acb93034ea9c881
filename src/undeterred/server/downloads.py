"""Send a folder's listed files: one by itself, or several as a tar that is never held whole."""

import itertools
import logging
import tarfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePosixPath

from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.types import Send

from undeterred.catalog.results.folders import Files, Folder
from undeterred.errors import NotFoundException, StorageError
from undeterred.server.responses import as_download
from undeterred.storage.backend import StoredFile, blocks_of

logger = logging.getLogger(__name__)

OPAQUE = "application/octet-stream"


def download(
    files: Files, folder: Folder, names: Collection[str], path: str, stem: str
) -> Response:
    """Of `names`: the file `path`, those in the folder `path`, or with no `path` all."""
    inside = path.rstrip("/")
    is_file = inside in names
    chosen = [inside] if is_file else [n for n in names if not path or n.startswith(f"{inside}/")]
    if path and not chosen:
        raise NotFoundException(f"There is no file or folder {path!r} in {stem}.")
    # Everything is checked before the first byte, while a refusal can still be sent.
    members = files.members(folder, chosen)
    own_name = PurePosixPath(inside).name
    if is_file:
        return one_file(members[inside], own_name)
    headers = as_download(f"{own_name or stem}.tar")
    return _MayBreakOff(_tar(members), media_type="application/x-tar", headers=headers)


def one_file(file: StoredFile, name: str) -> Response:
    if file.path:
        return FileResponse(file.path, media_type=OPAQUE, headers=as_download(name))
    blocks = blocks_of(file)
    # Most files are one block, so most faults show while a refusal can still be sent.
    content = itertools.chain([next(blocks, b"")], blocks)
    return _MayBreakOff(content, media_type=OPAQUE, headers=as_download(name))


class _MayBreakOff(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except StorageError as error:
            logger.warning("A download broke off, as its files changed. %s", error)


def _tar(members: Mapping[str, StoredFile]) -> Iterator[bytes]:
    """`tarfile` would write a whole member in one call, with no way to yield in between.

    If a file goes or shrinks meanwhile, the download breaks off, and so cannot pass for whole.
    """
    for name, file in members.items():
        entry = tarfile.TarInfo(name)
        if name.endswith("/"):
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            yield entry.tobuf()
        else:
            yield from _file(entry, file)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _file(entry: tarfile.TarInfo, file: StoredFile) -> Iterator[bytes]:
    with file.opened() as (entry.size, facts, blocks):
        entry.mode, entry.mtime = facts.mode & 0o755, facts.modified // 10**9
        yield entry.tobuf()
        yield from blocks
    yield bytes(-entry.size % tarfile.BLOCKSIZE)
