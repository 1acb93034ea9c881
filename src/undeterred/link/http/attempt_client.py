"""Requests on behalf of one attempt, and the files that go with them."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from undeterred.errors import StorageError
from undeterred.journal.records import FileDigest
from undeterred.link.http import messages
from undeterred.link.http.connection import Connection
from undeterred.storage import files
from undeterred.system import packing
from undeterred.system.disk import writing_to
from undeterred.system.retry import retry

OUTAGE_SECONDS = 300.0
_BLOCK_BYTES = 2**20
_Result = TypeVar("_Result")

_connection = functools.cache(Connection)


def through_outage(action: Callable[[], _Result]) -> _Result:
    """Retry a node's call while its server, or that server's catalog or disk, is failing."""
    return retry(action, StorageError, timeout=OUTAGE_SECONDS, pause=0.25, max_pause=5)


class FileChanged(StorageError):
    """A file is no longer what it was when its hash was taken."""


class AttemptClient:
    def __init__(self, url: str, attempt_uuid: str, token: str | None = None) -> None:
        """An attempt's own `token` goes in place of the user's."""
        self.url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._connection = _connection(url)
        self._path = f"/attempts/{attempt_uuid}"
        # When the server last took something, on the monotonic clock.
        self.last_progress = 0.0

    def call(self, method: str, path: str, kind: Any, message: Any = None, **options: Any) -> Any:
        """`kind` is the answer's type, or None. `options` are httpx's."""
        if message is not None:
            options["content"] = packing.encode(message)
        response = self._connection.request(
            method, self._path + path, headers=self._headers, **options
        )
        self.last_progress = time.monotonic()
        return None if kind is None else messages.decoded(response.content, kind)

    def renew_lease(self, seconds: float) -> None:
        self._connection.request("POST", f"{self._path}/lease", timeout=seconds)

    def upload(self, path: Path, digest: FileDigest) -> None:
        """Only `digest.size` bytes go, so the file may have grown since."""
        query = {"size": digest.size, "executable": os.access(path, os.X_OK)}
        try:
            with path.open("rb") as file:
                blocks = self._blocks(file, digest.size)
                self.call("PUT", f"/files/{digest.sha256}", None, params=query, content=blocks)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise FileChanged(f"{path} has gone.") from None
        except messages.BadDelivery:
            if files.digest(path) == digest:
                raise  # It was damaged on the way.
            raise FileChanged(f"{path} has changed.") from None

    def fetch(self, path: str, target: Path, **query: str) -> FileDigest:
        options = {"params": query, "headers": self._headers}
        with (
            self._connection.streaming("GET", self._path + path, **options) as response,
            writing_to(target),
        ):
            return files.write(target, response.iter_bytes(_BLOCK_BYTES))

    def download(self, checkpoint: str, name: str, digest: FileDigest, target: Path) -> None:
        if self.fetch(f"/checkpoints/{checkpoint}/file", target, name=name) != digest:
            raise StorageError(f"{name} of checkpoint {checkpoint} does not match its hash.")

    def _blocks(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        while block := file.read(min(_BLOCK_BYTES, size - file.tell())):
            yield block
            self.last_progress = time.monotonic()
