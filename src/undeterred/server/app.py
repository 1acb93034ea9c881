"""Put the whole server together: every route, and the pages."""

import functools
from typing import Any

import fastapi
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from undeterred.catalog.store import Store
from undeterred.server import openapi, pages, responses
from undeterred.server.address import Address
from undeterred.server.api import (
    comparisons,
    delivery,
    experiments,
    files,
    listings,
    models,
    operations,
    scripts,
    series,
    steering,
    trials,
    users,
)
from undeterred.server.gate import guarded_app
from undeterred.server.routing import PREFIX

_API = [
    module.routes
    for module in (
        *(listings, experiments, steering, trials, series, files, comparisons, models, users),
        *(operations, scripts, delivery),
    )
]


def create_app(store: Store, address: Address) -> fastapi.FastAPI:
    app = guarded_app(store, address, _API, for_people=True)
    app.include_router(pages.router)
    app.mount("/static", _Static(directory=pages.STATIC))
    document = functools.cache(lambda: openapi.document(app, _API))
    for path in ("/openapi.json", f"{PREFIX}/openapi.json"):
        app.add_route(path, lambda _: responses.as_json(document()), include_in_schema=False)
    return app


class _Static(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"  # Kept, but checked: it may be upgraded.
        return response
