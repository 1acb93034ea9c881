"""A browser's cookie, which holds a token of its own so that logging out can revoke it."""

import zlib

from starlette.requests import HTTPConnection
from starlette.responses import Response

from undeterred.catalog.entities.users import SESSION_SECONDS


def cookie_of(request: HTTPConnection) -> str:
    return request.cookies.get(_name(request), "")


def remember(request: HTTPConnection, response: Response, secret: str) -> None:
    """An empty secret removes the cookie."""
    response.set_cookie(
        _name(request),
        secret,
        max_age=SESSION_SECONDS if secret else 0,
        httponly=True,
        samesite="lax",
        secure=request.app.state.address.is_https,
    )


def _name(request: HTTPConnection) -> str:
    """Cookies ignore ports, and two servers on one host must not log each other out."""
    server = f"{request.headers.get('host')} {request.app.state.store.home.root}"
    return f"undeterred-{zlib.crc32(server.encode(errors='surrogateescape')):08x}"
