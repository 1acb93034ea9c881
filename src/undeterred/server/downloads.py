"""Send a folder's listed files: one by itself, or several as a tar that is never held whole."""

import logging
import os
import tarfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.types import Send

from undeterred.errors import NotFoundException, StorageError
from undeterred.server.responses import as_download
from undeterred.store.folders import Files, Folder

logger = logging.getLogger(__name__)

OPAQUE = "application/octet-stream"
_BLOCK_BYTES = 2**20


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
    members = files.paths(folder, chosen)
    own_name = PurePosixPath(inside).name
    if is_file:
        return FileResponse(members[inside], media_type=OPAQUE, headers=as_download(own_name))
    headers = as_download(f"{own_name or stem}.tar")
    return _MayBreakOff(_tar(members), media_type="application/x-tar", headers=headers)


class _MayBreakOff(StreamingResponse):
    async def stream_response(self, send: Send) -> None:
        try:
            await super().stream_response(send)
        except (FileNotFoundError, StorageError) as error:
            logger.warning("A download broke off, as its files changed. %s", error)


def _tar(members: Mapping[str, Path]) -> Iterator[bytes]:
    """`tarfile` would write a whole member in one call, with no way to yield in between.

    If a file goes or shrinks meanwhile, the download breaks off, and so cannot pass for whole.
    """
    for name, path in members.items():
        entry = tarfile.TarInfo(name)
        if name.endswith("/"):
            entry.type, entry.mode = tarfile.DIRTYPE, 0o755
            yield entry.tobuf()
        else:
            yield from _file(entry, path)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _file(entry: tarfile.TarInfo, path: Path) -> Iterator[bytes]:
    """As it was when it was opened: a running trial may add to it, or replace it."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        entry.size = left = status.st_size
        entry.mode, entry.mtime = status.st_mode & 0o755, int(status.st_mtime)
        yield entry.tobuf()
        while left:
            if not (block := file.read(min(left, _BLOCK_BYTES))):
                raise StorageError(f"{path} shrank while it was being sent.")
            left -= len(block)
            yield block
    yield bytes(-entry.size % tarfile.BLOCKSIZE)
