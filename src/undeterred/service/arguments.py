"""How the client refuses a request, or says that part of one has no effect."""

import logging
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
