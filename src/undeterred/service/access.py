"""Reach a store's service. Only here does it matter whether a server holds the store."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from undeterred.catalog.entities.users import Role, Users
from undeterred.catalog.store import Store
from undeterred.service.host import Host
from undeterred.service.operations import HostOperations, LocalService, Service
from undeterred.system.home import Home
from undeterred.system.processes import user_name

if TYPE_CHECKING:
    from undeterred.service.remote import RemoteService, RemoteUsers


@contextlib.contextmanager
def connect(home: Home | None = None) -> Iterator[Service]:
    """The service of a store, by default the environment's, with all that was written to it."""
    home = home or Home.from_environment()
    if home.url:
        yield _remote(home)
        return
    with Store.for_one_call(home) as store:
        store.refresh()
        yield LocalService(store)


@contextlib.contextmanager
def users() -> Iterator["Users | RemoteUsers"]:
    """The users and tokens of the environment's store."""
    with connect() as service:
        if isinstance(service, LocalService):
            yield service.store.users
        else:
            yield _remote(service.home).users


def host(home: Home) -> Host | HostOperations:
    """The machine that holds a store. Unlike `connect`, this never creates the store."""
    return _remote(home).host if home.url else Host()


def caller(home: Home) -> tuple[str, int, Role]:
    """The user's name, id and role. Whoever can open a store's folder can do anything to it."""
    if not home.url:
        return user_name(), os.getuid(), Role.ADMIN
    token = _remote(home).users.caller()
    return token.user, token.user_id, token.role


def _remote(home: Home) -> "RemoteService":
    return _cached_remote(home, os.environ.get("UNDETERRED_TOKEN"))


@functools.lru_cache(maxsize=16)
def _cached_remote(home: Home, _token: str | None) -> "RemoteService":
    """A connection keeps the token that it began with, so another token needs another."""
    from undeterred.service.remote import RemoteService

    return RemoteService(home)
