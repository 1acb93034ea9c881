"""Reach the store for one call at a time."""

import contextlib
from collections.abc import Iterator

from undeterred.store.home import Home
from undeterred.store.store import Store


@contextlib.contextmanager
def opened(home: Home) -> Iterator[Store]:
    """The store, caught up with everything that has been written to it."""
    with Store.for_one_call(home) as store:
        store.refresh()
        yield store
