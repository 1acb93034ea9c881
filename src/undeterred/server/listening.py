"""A socket, and the HTTP server to run on it."""

import socket

import uvicorn
from starlette.types import ASGIApp

from undeterred.errors import UndeterredError

_SHUTDOWN_SECONDS = 5


def listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        where = f"{host} port {port}" if port else host
        advice = " Choose another with --host or --port." if port else ""
        raise UndeterredError(f"Cannot listen on {where}: {reason}.{advice}") from None
    # Connections inherit it. Without it a small answer waits 40 ms for an acknowledgement.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return bound


def server(app: ASGIApp) -> uvicorn.Server:
    settings = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,  # It would show the token in a login link.
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(settings)
