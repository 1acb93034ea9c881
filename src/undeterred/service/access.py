"""Reach the store for one call at a time. Only here does it matter whether a server holds it."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from undeterred.catalog.entities.users import Role
from undeterred.catalog.store import Store
from undeterred.service.host import Site
from undeterred.service.store import LocalStore, Service
from undeterred.system.home import Home
from undeterred.system.processes import user_name

if TYPE_CHECKING:
    from undeterred.service.remote import RemoteStore


@contextlib.contextmanager
def connect(home: Home) -> Iterator[Service]:
    """The store, caught up with everything that has been written to it."""
    if home.url:
        yield _remote(home)
        return
    with Store.for_one_call(home) as store:
        store.refresh()
        yield LocalStore(store)


def site(home: Home) -> Site:
    """Unlike opening the store, this never creates one."""
    return _remote(home).site if home.url else Site()


def caller(home: Home) -> tuple[str, int, Role]:
    """The user's name, id and role. Whoever can open a store's folder can do anything to it."""
    if not home.url:
        return user_name(), os.getuid(), Role.ADMIN
    token = _remote(home).users.caller()
    return token.user, token.user_id, token.role


def _remote(home: Home) -> "RemoteStore":
    return _connected(home, os.environ.get("UNDETERRED_TOKEN"))


@functools.lru_cache(maxsize=16)
def _connected(home: Home, _token: str | None) -> "RemoteStore":
    """A connection keeps the token that it began with, so another token needs another."""
    from undeterred.service.remote import RemoteStore

    return RemoteStore(home)
