"""Put routes behind the gate, and turn what they raise into refusals."""

from collections.abc import Sequence
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from undeterred.catalog.store import Store
from undeterred.errors import NotFoundException, UndeterredError
from undeterred.server import pages, responses
from undeterred.server.address import Address
from undeterred.server.gate import Gate
from undeterred.server.routing import Routes

_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
_REFUSED = (
    *(UndeterredError, RequestValidationError, UnicodeEncodeError),
    *(HTTPException, ClientDisconnect),
)


def guarded_app(
    store: Store, address: Address, all_routes: Sequence[Routes], *, for_people: bool
) -> fastapi.FastAPI:
    """One that is not `for_people` takes only attempts' tokens, and never answers with a page."""
    # FastAPI's own pages for the document would load their scripts from a CDN, and its
    # redirects would not know of a proxy's prefix.
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    app.state.store, app.state.address, app.state.is_for_people = store, address, for_people
    for routes in all_routes:
        app.include_router(routes.router)
    for kind in _REFUSED:
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Gate, store=store, address=address, all_routes=all_routes)
    return app


def _refuse(request: fastapi.Request, error: Exception) -> Response:
    status = None
    if isinstance(error.__cause__, responses.TooLarge):  # FastAPI wraps what reading a body raises.
        error = error.__cause__
    elif isinstance(error, RequestValidationError):
        problems = (f"{'.'.join(map(str, p['loc']))}: {p['msg']}." for p in error.errors())
        error = UndeterredError(" ".join(problems))
    elif isinstance(error, ClientDisconnect):
        error = UndeterredError("The request was cut short.")
    elif isinstance(error, UnicodeEncodeError):  # JSON can spell half a character.
        error = UndeterredError("The request holds text that is not valid Unicode.")
    elif isinstance(error, HTTPException):
        status = error.status_code
        missing = NotFoundException(f"There is nothing at {request.scope['path']}.")
        error = missing if status == 404 else UndeterredError(f"{error.detail}.")
    if pages.wants_a_page(request):
        return pages.error_page(request, status or responses.status_of(error), str(error))
    return responses.as_error(error, status)
