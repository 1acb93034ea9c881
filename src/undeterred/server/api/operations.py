"""The Python client's transport: a route for each operation in the client's table."""

import inspect
from collections.abc import Iterator

import anyio.from_thread
import anyio.to_thread
from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from undeterred.catalog.entities.users import Role
from undeterred.link.http import wire
from undeterred.server import calls
from undeterred.server.routing import Routes, TrueStore
from undeterred.service.operations import OPERATIONS, Operation
from undeterred.storage import snapshot

routes = Routes("client transport")

_AS_THE_DISK_ALLOWS = 2**60
_MAX_CONFIG_BYTES = 2**24  # Each of its values comes with a file and a line.
_LARGER_BODIES = {
    "archives.unpack": _AS_THE_DISK_ALLOWS,
    "imports.add_checkpoints": _AS_THE_DISK_ALLOWS,
    "imports.add_events": _AS_THE_DISK_ALLOWS,
    "control.submit": snapshot.MAX_TAR_BYTES + _MAX_CONFIG_BYTES,
    "control.reopen": _MAX_CONFIG_BYTES,
    "site.inspect": _MAX_CONFIG_BYTES,
    "site.resolve": _MAX_CONFIG_BYTES,
    "files.describe": 2**24,
}


def _add(operation: Operation) -> None:
    async def endpoint(request: Request, store: TrueStore) -> Response:
        version = request.headers.get(wire.VERSION_HEADER)
        # A body that is no stream is read first, so that a slow sender holds no thread.
        body = _arriving(request) if operation.upload else iter([await request.body()])
        return await anyio.to_thread.run_sync(calls.carry_out, operation, store, body, version)

    parameters = ", ".join(operation.signature.parameters) or "none"
    endpoint.__name__ = operation.name
    endpoint.__doc__ = f"{inspect.getdoc(operation.function) or ''}\n\nArguments: {parameters}."
    limit = _LARGER_BODIES.get(operation.name)
    routes.add("POST", operation.path, operation.role, max_bytes=limit)(endpoint)
    sent = wire.STREAM if operation.upload else wire.MESSAGE
    answered = wire.STREAM if operation.item_type("return") else wire.MESSAGE
    vars(routes.router.routes[-1])["openapi_extra"] |= {
        "requestBody": {"required": True, "content": {sent: {}}},
        "responses": {"200": {"content": {answered: {}}}},
    }


def _arriving(request: Request) -> Iterator[bytes]:
    """For a worker thread, which takes the body at the pace at which it can store it."""
    chunks = request.stream()

    async def receive() -> bytes:
        try:
            return await anext(chunks, b"")
        except ClientDisconnect:
            return b""

    return iter(lambda: anyio.from_thread.run(receive), b"")


for _operation in OPERATIONS:
    _add(_operation)


@routes.post("/store/{name}", Role.VIEWER)
def unknown_operation(request: Request, name: str) -> Response:
    """Tells a client of another version why it is refused."""
    raise calls.mismatch(f"There is no operation {name}.", request.headers.get(wire.VERSION_HEADER))
