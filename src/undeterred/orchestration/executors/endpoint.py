"""The server to which trials report from nodes that do not see the store's disk."""

import functools
import logging
import socket
import subprocess
import sys
from urllib.parse import urlsplit

from undeterred.config import load_site
from undeterred.errors import UndeterredError
from undeterred.launch import environment
from undeterred.system.home import Home

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 5


class Endpoint:
    """The site's `server_url`, or else a server of our own that lasts as long as this process."""

    def __init__(self, home: Home, address: str) -> None:
        self._configured = load_site().server_url
        self._process: subprocess.Popen[str] | None = None
        if self._configured is None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "undeterred.server.endpoint", address],
                cwd=home.root,
                env=environment.for_own_process(home),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Trials still report after Ctrl-C.
            )

    @functools.cached_property
    def url(self) -> str:
        """Asked for late, so that the server starts while the nodes do."""
        if self._process is None:
            assert self._configured is not None
            _warn_if_silent(self._configured)
            return self._configured
        assert self._process.stdout is not None
        if url := self._process.stdout.readline().strip():
            return url
        raise UndeterredError("The server that trials report to could not start.")

    def require_running(self) -> None:
        if self._process is not None and self._process.poll() is not None:
            raise UndeterredError("The server that trials report to has died.")

    def close(self) -> None:
        if self._process is not None:
            with self._process:
                self._process.kill()  # All that it has answered for is in the store.


def _warn_if_silent(url: str) -> None:
    """It is no error: the server may be restarting, or known by this name to the nodes alone."""
    parts = urlsplit(url)
    try:
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), _ANSWER_SECONDS).close()
    except (OSError, ValueError):
        logger.warning(
            "Nothing answers at the site's server_url, %s. Trials wait for it. "
            "Is `undeterred serve` running?",
            url,
        )
