"""Run the server until it is told to stop."""

import contextlib
import logging
import os
import signal
import urllib.parse
from collections.abc import Callable

from undeterred.catalog.store import Store
from undeterred.errors import UndeterredError
from undeterred.orchestration import control
from undeterred.server import listening
from undeterred.server.address import Address
from undeterred.server.app import create_app
from undeterred.system.processes import user_name

logger = logging.getLogger(__name__)

_SHORTEST_SAFE_TOKEN = 16


def serve(host: str, port: int, address: Address, say: Callable[[str], None]) -> None:
    # The server's own store is the local one, and its trials must not inherit an admin's token.
    os.environ.pop("UNDETERRED_URL", None)
    given = os.environ.pop("UNDETERRED_TOKEN", "").strip()
    if not given.isascii():
        raise UndeterredError("UNDETERRED_TOKEN must be ASCII, as it travels in a header.")
    if given and len(given) < _SHORTEST_SAFE_TOKEN:
        logger.warning("UNDETERRED_TOKEN is short enough to guess. Leave it unset to get one.")
    with listening.listener(host, port) as listener:
        store = Store()
        token = store.users.admit_owner(user_name(), given or None)
        server = listening.server(create_app(store, address))
        _resume_experiments(store, say)
        url = address.url(listener.getsockname()[1])
        say(f"Serving {store.home.root}. Open this link, and keep it to yourself:")
        say(f"{url}/login?{urllib.parse.urlencode({'token': token})}")
        # Uvicorn raises the signal again once it has stopped, and scratch folders must still go.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


def _resume_experiments(store: Store, say: Callable[[str], None]) -> None:
    """Supervisors outlive the server, so these are the ones that went down with the machine."""
    store.refresh()
    if store.database.is_read_only:
        return
    for experiment_id in store.catalog.interrupted_while_served():
        try:
            control.activate(store, experiment_id, served=True)
            say(f"Resumed experiment {experiment_id}.")
        except UndeterredError as error:
            logger.warning("Experiment %d was not resumed. %s", experiment_id, error)
