"""How values and errors become responses."""

import json
import math
import urllib.parse
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.responses import Response

from undeterred import errors
from undeterred.system.disk import DiskFull


class TooLarge(errors.UndeterredError):
    """A request's body is past its limit."""


# The first that fits counts.
_STATUSES: list[tuple[type[Exception], int]] = [
    (errors.UnauthenticatedException, 401),
    (errors.ForbiddenException, 403),
    (errors.NotFoundException, 404),
    (TooLarge, 413),
    (DiskFull, 507),
    (errors.StorageError, 500),
]
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def as_json(value: Any, status: int = 200) -> Response:
    """JSON has no NaN or infinities, so they go as the strings that JavaScript reads as such."""
    body = msgspec.json.encode(_finite(msgspec.to_builtins(value, enc_hook=_listed)))
    return Response(body, status, media_type="application/json")


def as_error(error: Exception, status: int | None = None, warnings: Sequence[str] = ()) -> Response:
    """`kinds` names the error's classes, by which our client raises the same one."""
    kinds = [kind.__name__ for kind in type(error).__mro__ if issubclass(kind, Exception)]
    answer: dict[str, Any] = {"error": str(error), "kinds": kinds}
    if warnings:
        answer["warnings"] = warnings
    if isinstance(error, errors.InvalidFilter):
        answer["details"] = error.args
    # Unlike msgspec's, this encoder takes the surrogates that a file's name can bring.
    body = json.dumps(answer)
    response = Response(body, status or status_of(error), media_type="application/json")
    if response.status_code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES if isinstance(error, kind)), 400)


def as_download(name: str) -> dict[str, str]:
    """The headers for anything that a user wrote, so that a browser saves it and never runs it."""
    return {
        "Content-Disposition": f"attachment; filename*=UTF-8''{urllib.parse.quote(name, safe='')}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }


def _listed(array: Any) -> Any:
    return array.tolist()


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else _NOT_FINITE[repr(value)]
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list | tuple) else value
