"""The checks that every request passes before a route sees it, and how errors become refusals."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import anyio.to_thread
import fastapi
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from undeterred.catalog.entities.users import TokenRow
from undeterred.catalog.runs import tokens
from undeterred.catalog.runs.tokens import AttemptToken
from undeterred.catalog.store import Store
from undeterred.errors import (
    ForbiddenException,
    NotFoundException,
    StorageError,
    UnauthenticatedException,
    UndeterredError,
)
from undeterred.server import pages, responses, sessions
from undeterred.server.address import Address
from undeterred.server.routing import Routes
from undeterred.system import processes

MAX_BODY_BYTES = 2**20
_MAX_PATH_LENGTH = 2**12
_MAX_LOGIN_BYTES = 2**12
_OPEN_TO_ALL = re.compile(r"/login|/static/.*")
_SAFE_METHODS = ("GET", "HEAD")
_HEADERS = {
    # Plotly styles its charts inline.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; base-uri 'self'; "
    "form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
_REFUSED = (
    *(UndeterredError, RequestValidationError, UnicodeEncodeError),
    *(HTTPException, ClientDisconnect),
)


class Gate:
    """Middleware that checks a request's host, origin, size and token."""

    def __init__(
        self,
        app: ASGIApp,
        store: Store,
        address: Address,
        all_routes: Sequence[Routes],
    ) -> None:
        self._app = app
        self._store = store
        self._address = address
        self._body_limits = [(re.compile("^/login$"), _MAX_LOGIN_BYTES)]
        self._body_limits += [limit for routes in all_routes for limit in routes.body_limits]
        self._open_to_attempts = [
            route for routes in all_routes if routes.open_to_attempts for route in routes.patterns
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        # A proxy may or may not have taken its prefix off. Pages link by relative URLs.
        if self._address.prefix and f"{scope['path']}/".startswith(f"{self._address.prefix}/"):
            scope["path"] = scope["path"].removeprefix(self._address.prefix)
        request, send = Request(scope), _with_headers(send)
        limit = next((n for p, n in self._body_limits if p.match(scope["path"])), MAX_BODY_BYTES)
        try:
            self._require_own_site(request)
            if len(scope["path"]) > _MAX_PATH_LENGTH:
                raise UndeterredError(f"A path is at most {_MAX_PATH_LENGTH:,} characters.")
            if int(request.headers.get("content-length", 0)) > limit:
                raise _too_large(limit)
            if not _OPEN_TO_ALL.fullmatch(scope["path"]):
                token = request.state.token = await anyio.to_thread.run_sync(self._token, request)
                if isinstance(token, TokenRow):
                    processes.caller.set(token.user)
        except UndeterredError as error:
            await _refusal(request, error)(scope, receive, send)
        else:
            await self._app(scope, _limited(receive, limit), send)

    def _require_own_site(self, request: Request) -> None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not self._address.answers_to(host):
            raise ForbiddenException(
                f"This server does not answer to the name {host!r}. Start it with --allow-host "
                "or --public-url."
            )
        if origin is not None and not self._address.is_own_origin(origin, host):
            raise ForbiddenException(
                f"Requests from {origin!r} are refused. Behind a proxy, give serve --public-url."
            )
        # Browsers name the origin of every such request, and only they send cookies unasked.
        if origin is None and request.method not in _SAFE_METHODS and _goes_by_cookie(request):
            raise ForbiddenException("A change made with a cookie needs an Origin header.")

    def _token(self, request: Request) -> TokenRow | AttemptToken:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else sessions.cookie_of(request)
        if secret.startswith(tokens.PREFIX) or not request.app.state.is_for_people:
            return self._attempts_token(request, secret)
        if not secret:
            raise UnauthenticatedException("This server needs a token. Set UNDETERRED_TOKEN.")
        if (token := self._store.users.authenticate(secret)) is None:
            raise UnauthenticatedException("The server does not know this token, or revoked it.")
        with contextlib.suppress(StorageError):  # A full disk can still be read from.
            self._store.users.note_use(token)
        return token

    def _attempts_token(self, request: Request, secret: str) -> AttemptToken:
        if (token := tokens.authenticate(self._store, secret)) is None:
            raise UnauthenticatedException("This is not the token of an attempt that is running.")
        asked, path = request.method, request.scope["path"]
        if not any(asked == method and p.match(path) for method, p in self._open_to_attempts):
            raise ForbiddenException("An attempt's token is good only for delivering its results.")
        return token


def _goes_by_cookie(request: HTTPConnection) -> bool:
    has_token = request.headers.get("authorization", "").lower().startswith("bearer ")
    return not has_token and bool(sessions.cookie_of(request))


def _refusal(request: Request, error: UndeterredError) -> Response:
    if isinstance(error, UnauthenticatedException) and pages.wants_a_page(request):
        return pages.login_form(request)
    return responses.as_error(error)


def _too_large(limit: int) -> responses.TooLarge:
    return responses.TooLarge(f"The request is larger than its limit of {limit:,} bytes.")


def _limited(receive: Receive, limit: int) -> Receive:
    """A chunked body does not say its length beforehand."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise _too_large(limit)
        return message

    return counting


def _with_headers(send: Send) -> Send:
    async def adding(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            for name, value in _HEADERS.items():
                headers.setdefault(name, value)
        await send(message)

    return adding


def guarded_app(
    store: Store, address: Address, all_routes: Sequence[Routes], *, for_people: bool
) -> fastapi.FastAPI:
    """Put routes behind the gate. Without `for_people`, only attempts' tokens are taken."""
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
