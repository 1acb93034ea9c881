"""Reach the store for one call at a time."""

import contextlib
from collections.abc import Iterator

from undeterred.store.home import Home
from undeterred.store.store import Store

_stores: dict[Home, Store] = {}


@contextlib.contextmanager
def opened(home: Home) -> Iterator[Store]:
    """The store, caught up with everything that has been written to it."""
    if home not in _stores or not home.catalog.exists():
        _stores[home] = Store(home)
    store = _stores[home]
    try:
        store.refresh()
        yield store
    finally:
        # The caller may fork loader workers next, and an SQLite connection must not cross a fork.
        store.database.disconnect()
