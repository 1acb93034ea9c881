"""Put the routes, the pages and the gate together."""

import functools
from typing import Any

import fastapi
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from undeterred.errors import NotFoundException, UndeterredError
from undeterred.server import api, openapi, pages, responses
from undeterred.server.address import Address
from undeterred.server.gate import Gate
from undeterred.server.routing import PREFIX
from undeterred.store.store import Store

_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def create_app(store: Store, address: Address) -> fastapi.FastAPI:
    # FastAPI's own pages for the document would load their scripts from a CDN, and its
    # redirects would not know of a proxy's prefix.
    app = fastapi.FastAPI(openapi_url=None, redirect_slashes=False, telemetry=_NO_TELEMETRY)
    app.state.store, app.state.address = store, address
    for routes in api.ALL:
        app.include_router(routes.router)
    app.include_router(pages.router)
    app.mount("/static", _Static(directory=pages.STATIC))
    document = functools.cache(lambda: openapi.document(app, api.ALL))
    for path in ("/openapi.json", f"{PREFIX}/openapi.json"):
        app.add_route(path, lambda _: responses.as_json(document()), include_in_schema=False)
    for kind in (
        UndeterredError,
        RequestValidationError,
        UnicodeEncodeError,
        HTTPException,
        ClientDisconnect,
    ):
        app.add_exception_handler(kind, _refuse)
    limits = [limit for routes in api.ALL for limit in routes.body_limits]
    app.add_middleware(Gate, store=store, address=address, body_limits=limits)
    return app


class _Static(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"  # Kept, but checked: it may be upgraded.
        return response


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
