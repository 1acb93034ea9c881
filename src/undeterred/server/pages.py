"""The web pages. Each is one shell and a module in `static/js/pages` that fills it from the API."""

import importlib.util
import re
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio.to_thread
import jinja2
from fastapi import APIRouter, Request
from starlette.responses import FileResponse, HTMLResponse, RedirectResponse, Response

from undeterred import __version__
from undeterred.catalog.entities.users import Origin
from undeterred.catalog.store import Store
from undeterred.server import sessions

STATIC = Path(__file__).parent / "static"

# A page's path, its module, and the part of the navigation that it belongs to.
_PAGES = [
    ("/", "experiments", "experiments"),
    ("/experiments/{id:int}", "experiment", "experiments"),
    ("/trials", "trials", "trials"),
    ("/trials/{id:int}", "trial", "trials"),
    ("/compare", "compare", "compare"),
    ("/models", "models", "models"),
    ("/models/{id:int}", "model", "models"),
    ("/slots", "slots", "slots"),
]
_OWN_PAGE = re.compile(r"[a-z]+(/\d+)?(\?.*)?|(\?.*)?")
_templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)

router = APIRouter(include_in_schema=False)


def wants_a_page(request: Request) -> bool:
    is_api = request.scope["path"].startswith("/api/")
    is_browser = "text/html" in request.headers.get("accept", "")
    return is_browser and not is_api and request.app.state.is_for_people


def login_form(request: Request, problem: str = "", then: str | None = None) -> Response:
    here = request.scope["path"].lstrip("/")
    here += f"?{query}" if (query := request.scope["query_string"].decode("latin-1")) else ""
    return _render(request, "login.html", 401, problem=problem, then=here if then is None else then)


def error_page(request: Request, status: int, message: str) -> Response:
    return _render(request, "error.html", status, message=message)


@router.get("/login")
def follow_link(request: Request, token: str = "", then: str = "") -> Response:
    """The redirect takes the token out of the address bar."""
    return _log_in(request, token, then)


@router.post("/login")
async def submit_token(request: Request) -> Response:
    form = dict(urllib.parse.parse_qsl((await request.body()).decode(errors="replace")))
    token, then = form.get("token", ""), form.get("then", "")
    return await anyio.to_thread.run_sync(_log_in, request, token, then)


@router.post("/logout")
def log_out(request: Request) -> Response:
    if request.state.token.origin is Origin.SESSION:
        request.app.state.store.users.end_session(request.state.token)
    response = RedirectResponse("login", 303)
    sessions.remember(request, response, "")
    return response


@router.get("/static/plotly.min.js")
def plotly_js() -> Response:
    """From the installed package, so that nothing is vendored or fetched."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    path = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    return FileResponse(path, headers={"Cache-Control": "max-age=86400"})


def _log_in(request: Request, secret: str, then: str) -> Response:
    store: Store = request.app.state.store
    token = store.users.authenticate(secret.strip())
    if token is None or token.origin is Origin.SESSION:
        return login_form(request, "That token is not known here." if secret else "", then)
    store.users.note_use(token)
    response = RedirectResponse(f"./{then if _OWN_PAGE.fullmatch(then) else ''}", 303)
    sessions.remember(request, response, store.users.begin_session(token))
    return response


def _render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    # Relative, so that the pages work under any prefix that a proxy gives them.
    base = "./" + "../" * (request.scope["path"].count("/") - 1)
    token = getattr(request.state, "token", None)
    page = _templates.get_template(template)
    return HTMLResponse(page.render(base=base, token=token, version=__version__, **values), status)


def _shell(module: str, section: str) -> Callable[[Request], Response]:
    def show(request: Request) -> Response:
        return _render(request, "page.html", module=module, section=section, **request.path_params)

    return show


for _path, _module, _section in _PAGES:
    router.add_api_route(_path, _shell(_module, _section))
