"""Import a user's code: by name, and from a folder that is not on the path."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.system.extras import MissingExtra

_QUALIFIED_NAME = re.compile(r"\.*\w+(\.\w+)*:\w+(\.\w+)*")


def is_qualified_name(text: str) -> bool:
    return bool(_QUALIFIED_NAME.fullmatch(text))


def load_qualified(name: str) -> Any:
    """Import `package.module:Class`. A mistake in the name is told apart from one in the code."""
    module_name, _, attribute = name.lstrip(".").partition(":")
    try:
        module = importlib.import_module(module_name)
    except MissingExtra as error:
        raise error.with_traceback(None) from None  # The user's import line is not at fault.
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise InvalidExperimentException(
            f"Cannot load {name}: there is no module {module_name} in the code folder."
        ) from None
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        own = [k for k, v in vars(module).items() if getattr(v, "__module__", "") == module_name]
        raise InvalidExperimentException(
            f"Cannot load {name}: {module_name} has no {attribute}. "
            f"It defines {', '.join(own) or 'nothing'}."
        ) from None


@contextlib.contextmanager
def import_from_path(path: str | os.PathLike[str]) -> Iterator[None]:
    """Import from the folder `path`, such as a checkpoint's `code/`, even modules already loaded.

    Inside the block the folder's modules win. Afterwards those that they hid are back.
    """
    folder = Path(path).resolve()
    names = {
        entry.stem
        for entry in folder.iterdir()
        if entry.suffix == ".py" or (entry.is_dir() and _is_package(entry))
    } - {"__main__"}

    def take_modules() -> dict[str, Any]:
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in names}

    hidden = take_modules()
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    # Bytecode written into a stored checkpoint would change it.
    writes_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = writes_no_bytecode
        sys.path.remove(str(folder))
        take_modules()
        sys.modules.update(hidden)


def _is_package(folder: Path) -> bool:
    """A folder with no `__init__.py` does not hide an installed package of its name."""
    if not folder.name.isidentifier():
        return False
    if (folder / "__init__.py").exists():
        return True
    imported = sys.modules.get(folder.name)
    rival = imported.__spec__ if imported else importlib.util.find_spec(folder.name)
    return rival is None or rival.origin is None
