"""Say how to install an optional dependency, when it is first needed."""

import importlib.util

from undeterred.errors import UndeterredError


class MissingExtra(UndeterredError, ModuleNotFoundError):
    """An optional dependency is not installed."""


def require(module: str, purpose: str, extra: str | None = None) -> None:
    """Call it before importing `module`. The extra has the module's name, unless one is given."""
    if importlib.util.find_spec(module) is None:
        command = f'pip install ".[{extra or module}]"'
        message = f"{purpose} needs {module}. In your clone of Undeterred, run: {command}"
        raise MissingExtra(message, name=module)
