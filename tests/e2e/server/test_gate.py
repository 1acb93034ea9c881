"""Who gets in, and what they may do."""

import re
import socket

import httpx
import pytest
from server_support import Server
from support import undeterred

from undeterred.catalog.store import Store
from undeterred.server.gate import MAX_BODY_BYTES
from undeterred.system.home import Home

AS_A_BROWSER = {"Accept": "text/html"}
PUBLIC_URL = "https://lab.example/tools/undeterred"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("served"), "--public-url", PUBLIC_URL) as running:
        yield running


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.url) as client:
        yield client


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def new_user(server, name, role):
    return server.http.post("/api/v1/users", json={"name": name, "role": role}).json()["token"]


def cookie_from(response):
    return {"Cookie": response.headers["set-cookie"].partition(";")[0]}


def operations(server):
    for path, methods in server.get("openapi.json")["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), re.sub(r"\{\w+\}", "999", path), operation["x-role"]


def test_nothing_but_the_login_form_and_its_styles_is_served_without_a_token(server, stranger):
    routes = [(method, path) for method, path, _ in operations(server)]
    assert ("GET", "/api/v1/users") in routes
    for method, path in [*routes, ("GET", "/"), ("GET", "/openapi.json"), ("GET", "/nowhere")]:
        for headers in ({}, bearer("wrong")):
            assert stranger.request(method, path, headers=headers).status_code == 401, path
    form = stranger.get("/trials/3?tab=logs", headers=AS_A_BROWSER)
    assert (form.status_code, 'value="trials/3?tab=logs"' in form.text) == (401, True)
    assert stranger.get("/static/css/base.css").status_code == 200
    assert stranger.get("/static/%2e%2e/gate.py").status_code == 404


def test_each_route_refuses_the_roles_below_its_own(server, stranger):
    roles = ["viewer", "member", "admin"]
    tokens = {role: new_user(server, f"a {role}", role) for role in roles[:2]}
    refusals = 0
    for method, path, needed in operations(server):
        if needed == "viewer" and method != "GET":
            assert path.startswith(("/api/v1/tokens/", "/api/v1/store/")), path
        for role in roles[: roles.index(needed)]:
            answer = stranger.request(method, path, headers=bearer(tokens[role]))
            assert answer.status_code == 403, (role, method, path)
            refusals += 1
    assert refusals >= 10
    server.http.patch("/api/v1/users/a viewer", json={"role": "admin"})
    assert stranger.get("/api/v1/users", headers=bearer(tokens["viewer"])).status_code == 200


def test_tokens_are_hashed_and_revoking_one_ends_its_sessions(server, stranger):
    token = new_user(server, "revoked", "member")
    cookie = cookie_from(stranger.get("/login", params={"token": token}))
    stored = b"".join(path.read_bytes() for path in server.home.glob("catalog.db*"))
    assert b"revoked" in stored
    for secret in (token, server.token, cookie["Cookie"].partition("=")[2]):
        assert secret.encode() not in stored
    (own,) = stranger.get("/api/v1/tokens", headers=cookie).json()
    admins = server.get("me")["id"]
    assert stranger.delete(f"/api/v1/tokens/{admins}", headers=bearer(token)).status_code == 403
    assert stranger.delete(f"/api/v1/tokens/{own['id']}", headers=bearer(token)).status_code == 204
    for headers in (cookie, bearer(token)):
        assert stranger.get("/api/v1/me", headers=headers).status_code == 401


def test_the_link_sets_a_guarded_cookie_and_leads_only_to_our_own_pages(server, stranger):
    assert server.link == f"{PUBLIC_URL}/login?token={server.token}"
    answer = stranger.get("/login", params={"token": server.token})
    flags = answer.headers["set-cookie"].lower().split("; ")
    assert {"httponly", "samesite=lax", "secure"} <= set(flags)
    assert server.token not in answer.headers["set-cookie"]
    for then, location in [("trials/3?tab=logs", "./trials/3?tab=logs"), ("//elsewhere", "./")]:
        form = {"token": f" {server.token}\n", "then": then}
        assert stranger.post("/login", data=form).headers["location"] == location
    assert "not known" in stranger.post("/login", data={"token": "wrong"}).text


def test_other_sites_cannot_use_a_browsers_cookie(server, stranger):
    cookie = cookie_from(stranger.get("/login", params={"token": server.token}))
    next_port = f"http://127.0.0.1:{server.port + 1}"
    for origin in ({}, {"Origin": next_port}, {"Origin": "null"}):
        assert stranger.post("/logout", headers=cookie | origin).status_code == 403
    assert stranger.get("/api/v1/me", headers=cookie).status_code == 200
    assert stranger.post("/logout", headers={**cookie, "Origin": server.url}).status_code == 303
    assert stranger.get("/api/v1/me", headers=cookie).status_code == 401


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:80", 200), ("LAB.example", 200), ("rebound.example", 403)],
)
def test_it_answers_only_to_its_own_names(server, host, status):
    assert server.http.get("/api/v1/me", headers={"Host": host}).status_code == status


def test_a_proxy_may_keep_its_prefix_or_take_it_off(server):
    from_proxy = {"Host": "lab.example", "Origin": "https://lab.example", **AS_A_BROWSER}
    for prefix in ("", "/tools/undeterred"):
        page = server.http.get(f"{prefix}/trials/3", headers=from_proxy)
        assert '<base href="./../">' in page.text
        assert not re.search(r'(href|src|action)="(/|http)', page.text)
        assert "script-src 'self';" in page.headers["content-security-policy"]
        assert server.http.get(f"{prefix}/static/js/main.js").status_code == 200


def test_a_users_name_stays_text(server, stranger):
    token = new_user(server, '<img src=x onerror="alert(1)">', "viewer")
    page = stranger.get("/", headers=bearer(token)).text
    assert ("&lt;img src=x" in page, "<img src=x" in page) == (True, False)


def test_an_oversize_request_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(
            f"POST /api/v1/users HTTP/1.1\r\nHost: localhost\r\nContent-Length: {10**12}\r\n"
            f"Authorization: Bearer {server.token}\r\n\r\n".encode()
        )
        assert raw.recv(100).startswith(b"HTTP/1.1 413")
    chunks = (b" " * 2**16 for _ in range(MAX_BODY_BYTES // 2**16 + 1))
    assert server.http.post("/api/v1/users", content=chunks).status_code == 413


def test_a_request_that_is_cut_short_is_no_crash(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /login HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\na")
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    server.get("me")
    assert "Traceback" not in server.errors()


def test_mistakes_are_named(server):
    wrong = server.http.post("/api/v1/users", json={"name": "x", "role": "boss"})
    assert (wrong.status_code, "body.role" in wrong.json()["error"]) == (400, True)
    as_json = {"Content-Type": "application/json"}
    torn = server.http.post("/api/v1/users", content=r'{"name": "\ud83d"}', headers=as_json)
    assert (torn.status_code, "not valid Unicode" in torn.text) == (400, True)
    assert "at most 4,096" in server.http.get(f"/trials/{'9' * 5000}").json()["error"]
    missing = server.http.get("/nowhere", headers=AS_A_BROWSER)
    assert (missing.status_code, "nothing at /nowhere" in missing.text) == (404, True)
    taken = undeterred("serve", "--port", server.port, check=False)
    assert (taken.returncode, "Address already in use. Choose" in taken.stderr) == (1, True)


def test_the_openapi_document_refers_only_to_schemas_that_it_has(server):
    document = server.http.get("/api/v1/openapi.json")
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', document.text))
    assert {"UserRow", "Refusal"} <= referred <= document.json()["components"]["schemas"].keys()


def test_a_link_that_was_used_outlives_a_restart_and_an_old_variable_does_not(home):
    users = Store(Home(home)).users
    given, used = users.admit_owner("me", "from the environment"), users.admit_owner("me", None)
    users.note_use(users.authenticate(used))
    unused, newest = users.admit_owner("me", None), users.admit_owner("me", None)
    known = [users.authenticate(token) is not None for token in (given, used, unused, newest)]
    assert known == [False, True, False, True]
