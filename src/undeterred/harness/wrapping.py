"""Step into a trainer's loop at the places that have no hook."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(owner: object, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of one object's method go to `wrapper`, with the original as the first argument."""
    own = vars(owner).get(method)
    setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)
