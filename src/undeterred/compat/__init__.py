"""`import determined`: modules that answer with Undeterred's own classes and functions.

The shims are real files, so `python -m`, spawned workers and pickles find them as they would any
module. A launch puts `SHIMS` on `PYTHONPATH`; `undeterred-compat` exposes it to plain scripts.
"""

import importlib
import importlib.machinery
from collections.abc import Callable
from types import ModuleType
from typing import Any

from undeterred.launch.shims import SHIMS as SHIMS


def mirror(
    shim: dict[str, Any], original: str | None = None
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of a shim, given its globals.

    Nothing is copied, so a name that the original gains or rebinds later is seen. A package's
    submodules are shims too, and are imported when first used.
    """
    source = importlib.import_module(original) if original else ModuleType(shim["__name__"])

    def is_submodule(name: str) -> bool:
        folders = shim.get("__path__", [])
        return importlib.machinery.PathFinder.find_spec(name, folders) is not None

    def exported() -> list[str]:
        public = (name for name in dir(source) if not name.startswith("_"))
        return getattr(source, "__all__", None) or [n for n in public if not is_submodule(n)]

    def find(name: str) -> Any:
        if name == "__all__":
            return exported()
        # With the original's `__path__`, its submodules would load again under a second name.
        if name.startswith("__"):
            raise AttributeError(f"module {shim['__name__']!r} has no attribute {name!r}")
        if is_submodule(name):
            return importlib.import_module(f"{shim['__name__']}.{name}")
        return getattr(source, name)

    def names() -> list[str]:
        mirrored = (name for name in dir(source) if not name.startswith("__"))
        return [*{*shim, *mirrored} - {"mirror"}]

    return find, names


def become_shim(package: dict[str, Any]) -> None:
    """Make the top-level package with these globals the shim of the same name."""
    folder = SHIMS / package["__name__"]
    package["__path__"] = [str(folder)]
    body = folder / "__init__.py"
    exec(compile(body.read_bytes(), body, "exec"), package)
