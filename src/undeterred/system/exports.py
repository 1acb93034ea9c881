"""Public names that are imported only when first used."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def lazily(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module's `__getattr__`, which imports each name from its home when first used.

    A home is `module` itself or, as `module:`, the name within it.
    """

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(homes[name].removesuffix(":"))
        return getattr(module, name) if homes[name].endswith(":") else module

    return find
