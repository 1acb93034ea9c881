"""How the client refuses a request, or says that part of one has no effect."""

import difflib
import logging
from collections.abc import Collection
from typing import Any

from undeterred.errors import UndeterredError

logger = logging.getLogger("undeterred.client")


class InvalidRequest(UndeterredError, ValueError):
    """The arguments ask for something that cannot be done."""


def warn_unused(reason: str, **arguments: Any) -> None:
    """Name the arguments that were given, but never their values: one may be a password."""
    if given := [name for name, value in arguments.items() if value]:
        verb = "has" if len(given) == 1 else "have"
        logger.warning("%s %s no effect: %s.", ", ".join(given), verb, reason)


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 0:
            raise InvalidRequest(f"{name} cannot be negative, but is {count}.")


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence to follow one which says that `name` was not found."""
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    shown = [repr(other) for other in sorted(known)[:10]] + ["..."] * (len(known) > 10)
    return f"There are: {', '.join(shown)}." if known else "There are none."
