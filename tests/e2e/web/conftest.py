"""One real server for all the pages' tests, with a real search and a richly tracked run.

Experiment 1 is the search, with trials 1 to 6. Experiment 2 is the run, whose trial is 7. Tests may
add to the store, but leave those two as they are.
"""

import subprocess
import sys
import uuid

import pytest
from browser_support import chromium, logged_in
from server_support import Server
from support import Project
from web_support import SEARCH, TRACKED_SCRIPT


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    settings = {"UNDETERRED_HOME": str(folder / "store"), "UNDETERRED_SLOTS": str(folder / "slots")}
    with pytest.MonkeyPatch.context() as patch:
        for name in ("UNDETERRED_URL", "UNDETERRED_DATABASE", "UNDETERRED_ATTEMPT", "DET_MASTER"):
            patch.delenv(name, raising=False)
        for name, value in settings.items():
            patch.setenv(name, value)
        code = Project(folder / "code")
        code.write("notes.py", "print('<b>part of the snapshot</b>')\n")
        code.run(**SEARCH)
        script = code.write("train.py", TRACKED_SCRIPT)
        subprocess.run([sys.executable, script], cwd=code.folder, check=True)
        running = Server(folder / "store")
    with running:
        yield running


@pytest.fixture
def served_store(server, home, monkeypatch):
    """Point this process, and those that it starts, at the server's store and slots."""
    monkeypatch.setenv("UNDETERRED_HOME", str(server.home))
    monkeypatch.setenv("UNDETERRED_SLOTS", str(server.home.parent / "slots"))


@pytest.fixture(scope="module")
def browser():
    """Not for the session: Playwright keeps an event loop running in this thread."""
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, server):
    with logged_in(browser, server.link) as opened:
        yield opened


@pytest.fixture
def viewer_page(browser, server):
    user = {"name": f"viewer-{uuid.uuid4().hex[:8]}", "role": "viewer"}
    token = server.http.post("/api/v1/users", json=user).json()["token"]
    with logged_in(browser, f"{server.url}/login?token={token}") as opened:
        yield opened
