"""Send requests to a server, and raise its refusals as the errors that they were there."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import httpx

from undeterred import errors
from undeterred.system import processes

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5
# Longer than the catalog may keep a request waiting for its write lock.
_ANSWER_SECONDS = 300
# From a reverse proxy whose server is down.
_GATEWAY_FAILURES = (502, 503, 504)

_this_thread = threading.local()


def _is_not_about_ours(_: logging.LogRecord) -> bool:
    return not getattr(_this_thread, "is_sending", False)


# A script that logs at INFO would get a line for every request, and deliver that line too.
for _name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
    logging.getLogger(_name).addFilter(_is_not_about_ours)


class Connection:
    """Threads may share it, and a forked child makes connections of its own."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._clients: dict[int, httpx.Client] = {}

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """`path` is relative to `/api/v1`, and `options` are httpx's."""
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
    """Each client keeps sockets open, and a process may have thousands of runs."""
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
