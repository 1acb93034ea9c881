"""Send requests and files to a server, and raise its refusals as the errors they were there."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import httpx

from undeterred import errors
from undeterred.journal.records import FileDigest
from undeterred.link.http import messages
from undeterred.link.http.spool import AttemptSpool
from undeterred.link.requests import Reply, Request
from undeterred.storage import files
from undeterred.system import packing, processes
from undeterred.system.disk import writing_to
from undeterred.system.retry import retry

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
# Longer than the catalog may keep a request waiting for its write lock.
_ANSWER_SECONDS = 300
# How long a node waits for its server.
OUTAGE_SECONDS = 300.0
_BLOCK_BYTES = 2**20
# From a reverse proxy whose server is down.
_GATEWAY_FAILURES = (502, 503, 504)

_Result = TypeVar("_Result")
_this_thread = threading.local()


def _is_not_about_ours(_: logging.LogRecord) -> bool:
    return not getattr(_this_thread, "is_sending", False)


# A script that logs at INFO would get a line for every request, and deliver that line too.
for _name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
    logging.getLogger(_name).addFilter(_is_not_about_ours)


class Connection:
    """Requests to one server. Threads may share it, and a forked child opens its own sockets."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._clients: dict[int, httpx.Client] = {}

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Send a request. `path` is relative to `/api/v1`, and `options` are httpx's."""
        with self.streaming(method, path, **options) as response:
            response.read()
        return response

    @contextlib.contextmanager
    def streaming(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        _this_thread.is_sending = True
        try:
            with self._client().stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except httpx.TransportError as error:
            reason = str(error) or type(error).__name__
            raise errors.ServerUnreachable(f"Cannot reach {self.url}: {reason}.") from error
        finally:
            _this_thread.is_sending = False

    def _client(self) -> httpx.Client:
        if processes.own_pid not in self._clients:
            # Read here and never stored, so that no spec, journal or pickle holds it.
            token = os.environ.get("UNDETERRED_TOKEN", "").strip()
            if not token.isprintable():  # httpx would quote it in its refusal.
                raise errors.UnauthenticatedException(
                    "UNDETERRED_TOKEN must be only the token, on one line."
                )
            self._clients[processes.own_pid] = _shared_client(processes.own_pid, self.url, token)
        return self._clients[processes.own_pid]

    def _refusal(self, response: httpx.Response) -> Exception:
        response.read()
        try:
            answer = response.json()
            message, kinds = answer["error"], answer["kinds"]
        except (ValueError, KeyError, TypeError):
            status = f"{response.status_code} {response.reason_phrase}"
            if response.status_code in _GATEWAY_FAILURES:
                return errors.ServerUnreachable(
                    f"Cannot reach {self.url}: its proxy answered {status}."
                )
            return errors.StorageError(
                f"{self.url} answered {status}, and not as an Undeterred server does."
            )
        pass_on(answer.get("warnings", []))
        known = _subclasses(errors.UndeterredError)
        kind = next((known[name] for name in kinds if name in known), errors.UndeterredError)
        if kind is errors.InvalidFilter and answer.get("details"):
            return errors.InvalidFilter(*answer["details"])
        # Some take other arguments than the message that they end up with.
        return kind.__new__(kind, message)


@functools.lru_cache(maxsize=8)
def _shared_client(_pid: int, url: str, token: str) -> httpx.Client:
    """Share a client, as each keeps sockets open and a process may have thousands of runs."""
    return httpx.Client(
        base_url=f"{url}/api/v1",
        headers={b"Authorization": f"Bearer {token}".encode()} if token else {},
        timeout=httpx.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
        # Loading certificates takes longer than a short trial's requests do.
        verify=not url.startswith("http://"),
    )


def pass_on(warnings: list[str]) -> None:
    """Log here what the server logged while it answered."""
    for warning in warnings:
        logger.warning("%s", warning)


def _subclasses(kind: type[Exception]) -> dict[str, type[Exception]]:
    found = {kind.__name__: kind}
    for subclass in kind.__subclasses__():
        found |= _subclasses(subclass)
    return found


_connection = functools.cache(Connection)


def through_outage(action: Callable[[], _Result]) -> _Result:
    """Retry a node's call while its server, or that server's catalog or disk, is failing."""
    return retry(action, errors.StorageError, timeout=OUTAGE_SECONDS, pause=0.25, max_pause=5)


class FileChanged(errors.StorageError):
    """A file is no longer what it was when its hash was taken."""


class AttemptClient:
    """Calls the server for one attempt, with that attempt's own token if it has one."""

    def __init__(self, spool: AttemptSpool) -> None:
        assert spool.home.url is not None
        self.url = spool.home.url
        self._headers = {"Authorization": f"Bearer {spool.token}"} if spool.token else {}
        self._connection = _connection(self.url)
        self._path = f"/attempts/{spool.uuid}"
        # When the server last took something, on the monotonic clock.
        self.last_progress = 0.0

    def call(self, method: str, path: str, kind: Any, message: Any = None, **options: Any) -> Any:
        """Return the response decoded as `kind`, unless that is None. `options` are httpx's."""
        if message is not None:
            options["content"] = packing.encode(message)
        response = self._connection.request(
            method, self._path + path, headers=self._headers, **options
        )
        self.last_progress = time.monotonic()
        return None if kind is None else messages.decoded(response.content, kind)

    def send(self, request: Request[Reply], **options: Any) -> Reply:
        """Send a request to the server's handler, and return its reply."""
        reply: Reply = self.call("POST", "/requests", request.reply_type(), request, **options)
        return reply

    def renew_lease(self, seconds: float) -> None:
        self._connection.request("POST", f"{self._path}/lease", timeout=seconds)

    def upload(self, path: Path, digest: FileDigest) -> None:
        """Upload a file's first `digest.size` bytes, as it may have grown since."""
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
            raise errors.StorageError(f"{name} of checkpoint {checkpoint} does not match its hash.")

    def _blocks(self, file: BinaryIO, size: int) -> Iterator[bytes]:
        while block := file.read(min(_BLOCK_BYTES, size - file.tell())):
            yield block
            self.last_progress = time.monotonic()
