"""Optional dependencies: say how to install one, and recognize its classes."""

import importlib.util
import sys

from undeterred.errors import InvalidExperimentException


class MissingExtra(InvalidExperimentException, ModuleNotFoundError):
    """An optional dependency is not installed. No restart can mend that, so it is a refusal."""


def require(module: str, purpose: str, extra: str | None = None) -> None:
    """Raise `MissingExtra` unless `module` is installed. The extra has its name by default."""
    if importlib.util.find_spec(module) is None:
        raise MissingExtra(f"{purpose} needs {module}. {advice(extra or module)}", name=module)


def advice(extra: str) -> str:
    return f'In your clone of Undeterred, run: pip install ".[{extra}]"'


def is_a(value: object, module: str, name: str) -> bool:
    """Whether a value is of another library's class. That library is never imported for it."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)
