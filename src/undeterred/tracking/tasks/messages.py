"""What the facade says of the parts of ClearML that it does not carry out."""

import logging
from collections.abc import Mapping
from typing import Any, NoReturn

from undeterred.errors import UndeterredError

_logger = logging.getLogger("undeterred.clearml")
_already_said: set[str] = set()


def warn_once(message: str) -> None:
    """Log a warning the first time only, as reports are made in loops."""
    if message not in _already_said:
        _already_said.add(message)
        _logger.warning("%s", message)


def warn_unused(reason: str, arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if value:
            warn_once(f"{name} has no effect: {reason}.")


class NeedsServer:
    """A method, of the class or of its objects, that only a ClearML server or agent could serve."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UndeterredError(
            f"{self._name} needs a ClearML server or agent. Undeterred's Task only tracks."
        )


class NoEffect:
    """A method that tracking scripts call in passing, and that they can do without."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"{owner.__name__}.{name}"

    def __call__(self, *arguments: Any, **options: Any) -> None:
        warn_unused(self._reason, {self._name: True})
