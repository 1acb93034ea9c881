"""Run the client's and the command line's tests against each way of reaching a store.

Tests arrange results in the store's own folder, through `local_store`, and then use the client.
"""

import logging
import socket
import threading

import pytest
from support import local_store

THREAD_NAMES = ("uvicorn", "AnyIO worker thread")
LOCAL = ["sqlite", pytest.param("postgres", marks=pytest.mark.cluster)]


class ServerInThread:
    """Making an app takes longer than most tests, so one serves each test's store in turn."""

    def __init__(self):
        import uvicorn

        from undeterred.server.address import Address
        from undeterred.server.app import create_app

        self.store = None
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = create_app(_StoreOf(self), Address())
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        self._thread = threading.Thread(None, self._server.run, THREAD_NAMES[0], [[listener]])
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()


class _StoreOf:
    def __init__(self, server):
        self._server = server

    def __getattr__(self, name):
        return getattr(self._server.store, name)


@pytest.fixture(scope="session")
def server_in_thread():
    server = ServerInThread()
    yield server
    server.stop()


@pytest.fixture
def served(server_in_thread, home, monkeypatch):
    """Point the client at a server of this test's store, as its admin."""
    from undeterred.system.processes import user_name

    server_in_thread.store = store = local_store()
    monkeypatch.setenv("UNDETERRED_URL", server_in_thread.url)
    monkeypatch.setenv("UNDETERRED_TOKEN", store.users.admit_owner(user_name(), None))
    handle = logging.Handler.handle

    def as_if_in_two_processes(handler, record):
        is_servers = type(handler).__module__.startswith("undeterred.server")
        return is_servers == (record.threadName in THREAD_NAMES) and handle(handler, record)

    monkeypatch.setattr(logging.Handler, "handle", as_if_in_two_processes)
    yield server_in_thread
    store.database.disconnect()


@pytest.fixture(autouse=True, params=[*LOCAL, pytest.param("http", marks=pytest.mark.cluster)])
def reached_by(request):
    if request.param == "http":
        request.getfixturevalue("served")
    elif request.param == "postgres":
        request.getfixturevalue("catalog_in_postgres")
    return request.param


def local_only(reason):
    """Leave a test out of the contract. The reason is for whoever reads the test."""
    return pytest.mark.parametrize("reached_by", LOCAL, indirect=True)


def sqlite_only(reason):
    return pytest.mark.parametrize("reached_by", ["sqlite"], indirect=True)
