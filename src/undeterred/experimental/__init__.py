"""The client and `core_v2`, under the names that Determined gave them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from undeterred.client import *  # noqa: F403
else:
    _MODULES = ("client", "core_v2")

    # Lazy, so that a trial that imports `core_v2` does not load the catalog's libraries.
    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name[:1].isupper() and name in __dir__():
            return getattr(importlib.import_module("undeterred.client"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        exported = importlib.import_module("undeterred.client").__all__
        return [*_MODULES, *(name for name in exported if name[0].isupper())]
