"""Read and check a caller's arguments, and warn of those that have no effect."""

import logging
import operator
from collections.abc import Iterable
from typing import Any

from undeterred.errors import UndeterredError

logger = logging.getLogger("undeterred.client")


class InvalidRequest(UndeterredError, ValueError):
    """The arguments ask for something that cannot be done."""


def warn_unused(reason: str, **arguments: Any) -> None:
    """Warn of the given arguments by name, and never by value: one may be a password."""
    if given := [name for name, value in arguments.items() if value]:
        verb = "has" if len(given) == 1 else "have"
        logger.warning("%s %s no effect: %s.", ", ".join(given), verb, reason)


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 0:
            raise InvalidRequest(f"{name} cannot be negative, but is {count}.")


def as_id(given: int | str) -> int:
    """Read an id, which scripts often pass straight from `sys.argv`."""
    try:
        return int(given) if isinstance(given, str) else operator.index(given)
    except (TypeError, ValueError):
        raise InvalidRequest(f"An id is a whole number, not {given!r}.") from None


def names(given: Iterable[str] | None) -> list[str]:
    """List each name once. A lone string is one name, and not its letters."""
    listed = [given] if isinstance(given, str) else list(given or ())
    for name in listed:
        if not isinstance(name, str):
            raise InvalidRequest(f"Expected text, not {name!r}.")
    return list(dict.fromkeys(listed))
