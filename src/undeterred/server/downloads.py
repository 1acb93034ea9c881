"""Send a folder's listed files: one by itself, or several as a tar that is never held whole."""

import os
import stat
import tarfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from starlette.responses import FileResponse, Response, StreamingResponse

from undeterred.errors import NotFoundException, StorageError
from undeterred.server.responses import as_download

OPAQUE = "application/octet-stream"
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Folder:
    """Only `names` are ever sent, and only from inside `root`, which must be free of links.

    The name of a folder ends with a slash. `title` names it in errors, and `stem` its archive.
    """

    root: Path
    names: Collection[str]
    title: str
    stem: str

    def download(self, path: str = "") -> Response:
        """`path` is a file, a folder inside this one, or empty for everything."""
        inside = path.rstrip("/")
        if inside in self.names:
            headers = as_download(PurePosixPath(inside).name)
            return FileResponse(self._located(inside), media_type=OPAQUE, headers=headers)
        chosen = [name for name in self.names if not path or name.startswith(f"{inside}/")]
        if path and not chosen:
            raise NotFoundException(f"There is no {path!r} in {self.title}.")
        # Before the first byte, while a refusal can still be sent.
        members = {name: self._located(name) for name in chosen}
        headers = as_download(f"{PurePosixPath(inside).name or self.stem}.tar")
        return StreamingResponse(_tar(members), media_type="application/x-tar", headers=headers)

    def _located(self, name: str) -> Path:
        path = Path(os.path.realpath(self.root / name))
        is_there = path.is_dir() if name.endswith("/") else path.is_file()
        if not (is_there and path.is_relative_to(self.root) and os.access(path, os.R_OK)):
            raise NotFoundException(f"{name!r} is no longer in {self.title}, or cannot be read.")
        return path


def _tar(members: Mapping[str, Path]) -> Iterator[bytes]:
    """`tarfile` would write a whole member in one call, with no way to yield in between."""
    for name, path in members.items():
        entry, status = tarfile.TarInfo(name), path.stat()
        entry.mode, entry.mtime = status.st_mode & 0o755, int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            entry.type = tarfile.DIRTYPE
            yield entry.tobuf()
        else:
            entry.size = status.st_size
            yield entry.tobuf()
            yield from _first_bytes(path, entry.size)
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _first_bytes(path: Path, count: int) -> Iterator[bytes]:
    """A running trial's file may grow meanwhile. An error breaks the download off, visibly."""
    with path.open("rb") as file:
        while count:
            if not (block := file.read(min(count, _BLOCK_BYTES))):
                raise StorageError(f"{path} shrank while it was being sent.")
            count -= len(block)
            yield block
