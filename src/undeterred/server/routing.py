"""Declare the API's routes: who may call each, how much it may be sent, and what it returns."""

import functools
import inspect
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import fastapi
from starlette.responses import Response
from starlette.routing import compile_path

from undeterred.catalog.entities.users import Role, TokenRow
from undeterred.catalog.runs.tokens import AttemptToken
from undeterred.catalog.store import Store
from undeterred.errors import ForbiddenException
from undeterred.server import responses

PREFIX = "/api/v1"

_Endpoint = TypeVar("_Endpoint", bound=Callable[..., Any])


async def _unmasked_store(request: fastapi.Request) -> Store:
    store: Store = request.app.state.store
    return store


def _refreshed_unmasked_store(request: fastapi.Request) -> Store:
    store: Store = request.app.state.store
    store.refresh()
    return store


async def _store(request: fastapi.Request) -> Store:
    return (await _unmasked_store(request)).masked


def _refreshed_store(request: fastapi.Request) -> Store:
    return _refreshed_unmasked_store(request).masked


async def _caller(request: fastapi.Request) -> TokenRow | AttemptToken:
    token: TokenRow | AttemptToken = request.state.token
    return token


# What an endpoint's parameters can ask for.
CurrentStore = Annotated[Store, fastapi.Depends(_refreshed_store)]
UnrefreshedStore = Annotated[Store, fastapi.Depends(_store)]
# With secrets, for routes that run trials or serve them. These must show none to a person.
UnmaskedStore = Annotated[Store, fastapi.Depends(_unmasked_store)]
CurrentUnmaskedStore = Annotated[Store, fastapi.Depends(_refreshed_unmasked_store)]
Caller = Annotated[TokenRow, fastapi.Depends(_caller)]
# Of routes that are open to attempts. The gate lets an attempt's token reach no others.
AnyCaller = Annotated[TokenRow | AttemptToken, fastapi.Depends(_caller)]


class Routes:
    """A group of routes. Each returns a `Response`, nothing, or a value that msgspec can encode."""

    def __init__(self, tag: str, *, open_to_attempts: bool = False) -> None:
        self.open_to_attempts = open_to_attempts
        self.patterns: list[tuple[str, re.Pattern[str]]] = []
        self.router = fastapi.APIRouter(prefix=PREFIX, tags=[tag])
        self.body_limits: list[tuple[re.Pattern[str], int]] = []
        # By path and method, for the OpenAPI document.
        self.result_types: dict[tuple[str, str], Any] = {}

    def get(self, path: str, role: Role = Role.VIEWER) -> Callable[[_Endpoint], _Endpoint]:
        return self.add("GET", path, role)

    def post(self, path: str, role: Role = Role.MEMBER) -> Callable[[_Endpoint], _Endpoint]:
        return self.add("POST", path, role)

    def add(
        self, method: str, path: str, role: Role = Role.MEMBER, *, max_bytes: int | None = None
    ) -> Callable[[_Endpoint], _Endpoint]:
        pattern, documented_path, _ = compile_path(PREFIX + path)
        self.patterns.append((method, pattern))
        if max_bytes is not None:
            self.body_limits.append((pattern, max_bytes))

        async def require_role(caller: AnyCaller) -> None:
            if isinstance(caller, TokenRow) and not caller.role.covers(role):
                raise ForbiddenException(
                    f"This needs the role {role.value}, and {caller.user} has {caller.role.value}."
                )

        def register(endpoint: _Endpoint) -> _Endpoint:
            result = typing.get_type_hints(endpoint)["return"]
            is_empty = result is type(None)
            if not is_empty and not (inspect.isclass(result) and issubclass(result, Response)):
                self.result_types[documented_path, method.lower()] = result
            self.router.add_api_route(
                path,
                _responding(endpoint, is_empty),
                methods=[method],
                response_model=None,
                status_code=204 if is_empty else 200,
                dependencies=[fastapi.Depends(require_role)],
                openapi_extra={"x-role": role.value},
            )
            return endpoint

        return register


def _responding(endpoint: Callable[..., Any], is_empty: bool) -> Callable[..., Any]:
    def as_response(result: Any) -> Response:
        if is_empty:
            return Response(status_code=204)
        return result if isinstance(result, Response) else responses.as_json(result)

    @functools.wraps(endpoint)
    async def awaiting(**arguments: Any) -> Response:
        return as_response(await endpoint(**arguments))

    @functools.wraps(endpoint)
    def calling(**arguments: Any) -> Response:
        return as_response(endpoint(**arguments))

    return awaiting if inspect.iscoroutinefunction(endpoint) else calling
