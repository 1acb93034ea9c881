"""Watch calls into other people's code, without changing what they do."""

import contextlib
import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any

logger = logging.getLogger("undeterred.tracking")

Patch = contextlib.AbstractContextManager[Any]

_INHERITED = object()
# What each wrapper replaced, from when it is no longer wanted until it is on top and can go.
_retired: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Guard:
    """A block whose failure is one warning, however often it fails."""

    def __init__(self, switch: str) -> None:
        self._switch = switch
        self._has_warned = False

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._has_warned:
            self._has_warned = True
            logger.warning("Capture of %s is incomplete: %r", self._switch, error)
        return True

    def after(self, observe: Callable[..., None]) -> Callable[..., Any]:
        """For `patched`: make the call, then show `observe` its result and its arguments."""

        def around(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            with self:
                observe(result, *args, **kwargs)
            return result

        return around


@contextlib.contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Send calls through `around(original, ...)`. Patches may be undone in any order."""
    original, replaced = getattr(owner, name), vars(owner).get(name, _INHERITED)
    is_wanted = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if is_wanted else original(*args, **kwargs)

    if isinstance(owner, ModuleType):  # Pickle looks a function up where it says that it lives.
        wrapper.__module__ = owner.__name__
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        is_wanted = False
        _retired[wrapper] = replaced
        while (top := vars(owner).get(name)) in _retired:
            if (below := _retired.pop(top)) is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, below)


@contextlib.contextmanager
def once_imported(
    name: str, guard: Guard, patches: Callable[[Any], Sequence[Patch]]
) -> Iterator[None]:
    """Apply `patches(module)` now, or when someone else imports the module."""
    with contextlib.ExitStack() as stack:

        def apply(module: ModuleType) -> None:
            with guard:
                for patch in patches(module):
                    stack.enter_context(patch)

        if (module := sys.modules.get(name)) is not None:
            apply(module)
        else:
            watcher = _ImportWatcher(name, apply)
            # A new list each time, as another thread's import may be part-way through this one.
            sys.meta_path = [watcher, *sys.meta_path]
            stack.callback(watcher.leave)
        yield


class _ImportWatcher:
    def __init__(self, name: str, on_import: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._on_import = on_import

    def leave(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec, self._notify)  # type: ignore[assignment]
                return spec
        return None

    def _notify(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            self.leave()
            self._on_import(module)


class _NotifyingLoader:
    """Stands in for a module's loader until the module runs, which never sees it."""

    def __init__(self, spec: ModuleSpec, on_import: Callable[[ModuleType], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(module)
