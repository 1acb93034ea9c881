"""Run the server until it is told to stop."""

import contextlib
import logging
import os
import socket
import urllib.parse
from collections.abc import Callable

import uvicorn

from undeterred._users import user_name
from undeterred.errors import UndeterredError
from undeterred.orchestration import control
from undeterred.server.address import Address
from undeterred.server.app import create_app
from undeterred.store.store import Store

logger = logging.getLogger(__name__)

_SHORTEST_SAFE_TOKEN = 16
_SHUTDOWN_SECONDS = 5


def serve(host: str, port: int, address: Address, say: Callable[[str], None]) -> None:
    # The server's own store is the local one, and its trials must not inherit an admin's token.
    os.environ.pop("UNDETERRED_URL", None)
    given = os.environ.pop("UNDETERRED_TOKEN", "").strip()
    if not given.isascii():
        raise UndeterredError("UNDETERRED_TOKEN must be ASCII, as it travels in a header.")
    if given and len(given) < _SHORTEST_SAFE_TOKEN:
        logger.warning("UNDETERRED_TOKEN is short enough to guess. Leave it unset to get one.")
    with _listening(host, port) as listener:
        store = Store()
        token = store.users.admit_owner(user_name(), given or None)
        settings = uvicorn.Config(
            create_app(store, address),
            log_level="warning",
            access_log=False,  # It would show the token in a login link.
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        _resume_experiments(store, say)
        url = address.url(listener.getsockname()[1])
        say(f"Serving {store.home.root}. Open this link, and keep it to yourself:")
        say(f"{url}/login?{urllib.parse.urlencode({'token': token})}")
        with contextlib.suppress(KeyboardInterrupt):
            uvicorn.Server(settings).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise UndeterredError(
            f"Cannot listen on {host} port {port}: {reason}. Choose another with --host or --port."
        ) from None
    # Connections inherit it. Without it a small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _resume_experiments(store: Store, say: Callable[[str], None]) -> None:
    """Supervisors outlive the server, so these are the ones that went down with the machine."""
    store.refresh()
    for experiment_id in store.catalog.interrupted_while_served():
        try:
            control.activate(store, experiment_id, served=True)
            say(f"Resumed experiment {experiment_id}.")
        except UndeterredError as error:
            logger.warning("Experiment %d was not resumed. %s", experiment_id, error)
