"""Read arguments in the forms that scripts pass them in."""

import operator
from collections.abc import Iterable

from undeterred.service.arguments import InvalidRequest


def as_id(given: int | str) -> int:
    """Scripts often pass an id straight from `sys.argv`."""
    try:
        return int(given) if isinstance(given, str) else operator.index(given)
    except (TypeError, ValueError):
        raise InvalidRequest(f"An id is a whole number, not {given!r}.") from None


def names(given: Iterable[str] | None) -> list[str]:
    """Each of them once. A lone string is one name, and not its letters."""
    listed = [given] if isinstance(given, str) else list(given or ())
    for name in listed:
        if not isinstance(name, str):
            raise InvalidRequest(f"Expected text, not {name!r}.")
    return list(dict.fromkeys(listed))
