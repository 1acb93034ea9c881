"""The transport of a trial on its store's own host, which calls the handler in its own process."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from undeterred.journal.spec import AttemptSpec
from undeterred.link.handler import Access, Caller, handle
from undeterred.link.requests import Reply, Request
from undeterred.system import forks, interrupts
from undeterred.system.home import Home

if TYPE_CHECKING:
    from undeterred.catalog.store import Store


@contextlib.contextmanager
def briefly_open(home: Home) -> Iterator["Store"]:
    """Open the store in a process that may fork. A fork waits until the block ends."""
    with interrupts.deferred(), forks.held_off:
        from undeterred.catalog.store import Store

        with Store.for_one_call(home, retries_outages=True) as store:
            yield store


class DirectTransport:
    """Opens the catalog only if the handler needs it, and only until the reply is ready."""

    def __init__(self, spec: AttemptSpec) -> None:
        self._spec = spec

    def send(self, request: Request[Reply]) -> Reply:
        spec = self._spec
        with contextlib.ExitStack() as stack:

            @functools.cache
            def open_store() -> "Store":
                return stack.enter_context(briefly_open(Home(Path(spec.home))))

            ids = spec.uuid, spec.number, spec.trial_id, spec.experiment_id
            return handle(Caller(Access.LOCAL, *ids, open_store, spec), request)
