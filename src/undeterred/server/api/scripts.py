"""How a plain script on another host begins and ends its attempt. A managed trial does neither."""

import contextlib
from collections.abc import AsyncIterator

import fastapi
from starlette.responses import Response

from undeterred.journal.records import FileDigest
from undeterred.link.http import messages
from undeterred.link.http.messages import decoded
from undeterred.server import receiving
from undeterred.server.api.delivery import ATTEMPT, MAX_MESSAGE_BYTES, Body, Own, packed
from undeterred.server.routing import Caller, Routes, UnmaskedStore

routes = Routes("delivery")


@contextlib.asynccontextmanager
async def _listening(app: fastapi.FastAPI) -> AsyncIterator[None]:
    app.state.store.ingester.adopt_leases()
    yield


routes.router.lifespan_context = _listening


@routes.add("PUT", ATTEMPT, max_bytes=MAX_MESSAGE_BYTES)
def begin_attempt(store: UnmaskedStore, caller: Caller, attempt: str, body: Body) -> Response:
    """Begin a script's attempt under a UUID of its choosing. Asking again changes nothing."""
    return packed(receiving.begin(store, attempt, caller, decoded(body, messages.StartRequest)))


@routes.post(f"{ATTEMPT}/lease")
def renew_lease(own: Own) -> None:
    own.store().attempts.renew_lease(own.uuid)


@routes.add("POST", f"{ATTEMPT}/ending", max_bytes=MAX_MESSAGE_BYTES)
def end_attempt(own: Own, body: Body) -> None:
    receiving.Receiver(own).end(decoded(body, messages.FinishRequest))


@routes.post(f"{ATTEMPT}/code/{{snapshot}}")
def keep_code(own: Own, snapshot: str, body: Body) -> Response:
    """Answers with the archive's hash, if it must be uploaded first."""
    return packed(receiving.Receiver(own).take_code(decoded(body, FileDigest), snapshot))
