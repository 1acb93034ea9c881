"""The API's OpenAPI document. FastAPI describes the requests, and msgspec the results."""

from collections.abc import Sequence
from typing import Any

import fastapi
import msgspec
from fastapi.openapi.utils import get_openapi

from undeterred import __version__
from undeterred.server.routing import Routes

_ABOUT = (
    "Every request needs `Authorization: Bearer TOKEN`, and a route's `x-role` is the least role "
    'that may call it. NaN and the infinities are the strings "NaN", "Infinity" and "-Infinity". '
    "Times are seconds since 1970."
)


class Refusal(msgspec.Struct):
    error: str
    kinds: list[str]


def document(app: fastapi.FastAPI, all_routes: Sequence[Routes]) -> dict[str, Any]:
    described = get_openapi(
        title="Undeterred", version=__version__, description=_ABOUT, routes=app.routes
    )
    types = {key: kind for routes in all_routes for key, kind in routes.result_types.items()}
    (refusal, *results), schemas = msgspec.json.schema_components(
        [Refusal, *types.values()], ref_template="#/components/schemas/{name}"
    )
    for (path, method), schema in zip(types, results, strict=True):
        described["paths"][path][method]["responses"]["200"] = _response("The result.", schema)
    for operations in described["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _response("Why it was refused.", refusal)
    components = described.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | schemas
    for unused in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(unused, None)
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    return {**described, "security": [{"token": []}]}


def _response(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
