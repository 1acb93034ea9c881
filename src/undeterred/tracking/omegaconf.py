"""Read an OmegaConf config without changing what the script gets from it later.

A resolver may draw a random number, count its calls or fill a cache, so only those that are plain
arithmetic are called. An entry that needs any other, or that does not resolve, is kept as written.
"""

import contextlib
import inspect
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_READ_ONLY = (
    "hydra",
    "oc.create",
    "oc.decode",
    "oc.dict.keys",
    "oc.dict.values",
    "oc.env",
    "oc.select",
)
_PURE_MODULES = {"builtins", "math", "operator", "_operator"}
_IMPURE_BUILTINS = {"__import__", "exec", "hash", "id", "input", "next", "open", "print"}
_replacing = threading.RLock()


def entries(config: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a `DictConfig`, or the indices and items of a `ListConfig`."""
    written = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    if not isinstance(written, dict | list):
        return []
    found = []
    with _only_harmless_resolvers():
        for key, value in written.items() if isinstance(written, dict) else enumerate(written):
            try:
                found.append((key, config[key]))
            except Exception:
                found.append((key, value))
    return found


@contextlib.contextmanager
def _only_harmless_resolvers() -> Iterator[None]:
    # OmegaConf has no public way to list its resolvers, or to resolve with other ones.
    registry = sys.modules["omegaconf.basecontainer"].BaseContainer._resolvers  # noqa: SLF001
    with _replacing:
        others = {name: call for name, call in registry.items() if name not in _READ_ONLY}
        registry.update({name: _guarded(name, call) for name, call in others.items()})
        try:
            yield
        finally:
            registry.update(others)


def _guarded(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
    reader = threading.get_ident()

    def resolve(config: Any, parent: Any, node: Any, args: Any, written_args: Any) -> Any:
        if threading.get_ident() != reader:
            return call(config, parent, node, args, written_args)
        registered = inspect.getclosurevars(call).nonlocals
        if not _is_pure(registered["resolver"], args):
            raise LookupError(name)
        if registered.get("use_cache", True):
            return registered["resolver"](*args)
        return call(config, parent, node, args, written_args)

    return resolve


def _is_pure(function: Any, args: Any) -> bool:
    """Whether a function can reach nothing but its arguments and arithmetic."""
    evaluated = set(re.findall(r"\w+", str(args)))  # The names that `eval` would look up.
    if function is eval:
        return evaluated.isdisjoint(_IMPURE_BUILTINS)
    if not inspect.isfunction(function):
        name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
        return module in _PURE_MODULES and name not in _IMPURE_BUILTINS
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if function.__closure__ or not all(isinstance(d, str | float | int | None) for d in defaults):
        return False
    outside = (function.__globals__.keys() | sys.modules.keys() | _IMPURE_BUILTINS) - _PURE_MODULES
    names = set(_names(function.__code__))
    return outside.isdisjoint(names | evaluated if "eval" in names else names)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
