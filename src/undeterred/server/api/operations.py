"""A route for each operation of the service. No argument is trusted."""

import contextlib
import contextvars
import inspect
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import anyio.from_thread
import anyio.to_thread
import msgspec
from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse

from undeterred import __version__
from undeterred.catalog.entities.users import Role
from undeterred.catalog.rows import ExperimentRow
from undeterred.catalog.store import Store
from undeterred.config import masked
from undeterred.errors import UndeterredError
from undeterred.link.http import wire
from undeterred.server import responses
from undeterred.server.routing import Routes, UnmaskedStore
from undeterred.service.operations import OPERATIONS, AnyOperation, LocalService

logger = logging.getLogger(__name__)

routes = Routes("client transport")

# What values of the right types can still cause, such as an id beyond the catalog's integers.
_BAD_VALUE = (OverflowError, RecursionError, ValueError, OSError)
_CONFLICT = 409

_warnings: contextvars.ContextVar[list[str]] = contextvars.ContextVar("warnings")


class _WarningCollector(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (warnings := _warnings.get(None)) is not None:
            warnings.append(record.getMessage())


logging.getLogger("undeterred").addHandler(_WarningCollector(logging.WARNING))


def _respond(
    operation: AnyOperation, store: Store, body: Iterator[bytes], version: str | None
) -> Response:
    """Carry out an operation. Each call has its own context, and so its own warnings."""
    warnings: list[str] = []
    _warnings.set(warnings)
    try:
        arguments = _arguments(operation, body, version)
        store.refresh()
        result = LocalService(store, served=True).call(operation, **arguments)
        if operation.item_type("return"):
            first = list(itertools.islice(result, 1))  # Until then, it can still be refused.
            frames = itertools.chain([wire.Answer(None, warnings, __version__)], first, result)
            return StreamingResponse(_until_broken(wire.framed(frames)), media_type=wire.STREAM)
    except UndeterredError as error:
        return _refusal(error, warnings)
    except _BAD_VALUE as error:
        cause = UndeterredError(f"{operation.name} cannot be done with these arguments: {error}.")
        return _refusal(cause, warnings)
    answer = wire.Answer(_without_secrets(result), warnings, __version__)
    return Response(wire.encode(answer), media_type=wire.MESSAGE)


def _mismatch(problem: str, version: str | None) -> UndeterredError:
    if version in (None, __version__):
        return UndeterredError(problem)
    return UndeterredError(
        f"{problem} The server runs Undeterred {__version__}, and the client {version}: use the "
        "same on both sides."
    )


def _arguments(
    operation: AnyOperation, body: Iterator[bytes], version: str | None
) -> dict[str, Any]:
    @contextlib.contextmanager
    def checking() -> Iterator[None]:
        try:
            yield
        except (msgspec.DecodeError, TypeError) as error:
            raise _mismatch(f"Wrong arguments for {operation.name}: {error}.", version) from None

    def items(kind: Any) -> Iterator[Any]:
        with checking():
            yield from (wire.typed(frame, kind) for frame in frames)

    with checking():
        frames = wire.unframed(body) if operation.upload else map(wire.decode, body)
        given = next(frames, None)
        _require_json(given)
        arguments = msgspec.structs.asdict(wire.typed(given, operation.arguments))
    if operation.upload:
        arguments[operation.upload] = items(operation.item_type(operation.upload))
    return arguments


def _require_json(value: Any) -> None:
    """Metadata and the like may be anything, so long as the catalog can hold it."""
    if isinstance(value, dict | list):
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            raise TypeError("a key is not text")
        for item in value.values() if isinstance(value, dict) else value:
            _require_json(item)
    elif not isinstance(value, str | int | float | None):
        raise TypeError(f"{type(value).__name__} is not among JSON's types")


def _without_secrets(result: Any) -> Any:
    """Trials need some secrets, so configs are stored with those. No client does."""
    if isinstance(result, ExperimentRow):
        shown = {"config": masked(result.config), "written_config": masked(result.written_config)}
        return msgspec.structs.replace(result, **shown)
    return [*map(_without_secrets, result)] if isinstance(result, list) else result


def _until_broken(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """End a stream early on an error. The client notices that the last frame is missing."""
    try:
        yield from chunks
    except UndeterredError as error:
        logger.warning("A download was cut short. %s", error)


def _refusal(error: UndeterredError, warnings: list[str]) -> Response:
    """What the store cannot do, such as write to a folder that a config names, is no crash."""
    status = responses.status_of(error)
    return responses.as_error(error, _CONFLICT if status == 500 else status, warnings)


def _add(operation: AnyOperation) -> None:
    async def endpoint(request: Request, store: UnmaskedStore) -> Response:
        version = request.headers.get(wire.VERSION_HEADER)
        # A body that is no stream is read first, so that a slow sender holds no thread.
        body = _arriving(request) if operation.upload else iter([await request.body()])
        return await anyio.to_thread.run_sync(_respond, operation, store, body, version)

    parameters = ", ".join(operation.signature.parameters) or "none"
    endpoint.__name__ = operation.name
    endpoint.__doc__ = f"{inspect.getdoc(operation.method) or ''}\n\nArguments: {parameters}."
    routes.add("POST", operation.path, operation.role, max_bytes=operation.max_bytes)(endpoint)
    sent = wire.STREAM if operation.upload else wire.MESSAGE
    answered = wire.STREAM if operation.item_type("return") else wire.MESSAGE
    vars(routes.router.routes[-1])["openapi_extra"] |= {
        "requestBody": {"required": True, "content": {sent: {}}},
        "responses": {"200": {"content": {answered: {}}}},
    }


def _arriving(request: Request) -> Iterator[bytes]:
    """Stream the body to a worker thread, at the pace at which that can store it."""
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
    """Tell a client of another version why it is refused."""
    raise _mismatch(f"There is no operation {name}.", request.headers.get(wire.VERSION_HEADER))
