"""Watch calls into other people's code, without changing what they do."""

import contextlib
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any

logger = logging.getLogger("undeterred.tracking")

Patch = contextlib.AbstractContextManager[Any]

_INHERITED = object()
# For each wrapper, what it replaced and whom it serves. One that serves nobody goes once it is on
# top.
_wrappers: weakref.WeakKeyDictionary[Any, tuple[Any, list[Any]]] = weakref.WeakKeyDictionary()
_patching = threading.RLock()
os.register_at_fork(
    before=_patching.acquire, after_in_parent=_patching.release, after_in_child=_patching.release
)
# A guard that is made while this is set observes only the calls during which it gives true.
hearing: ContextVar[Callable[[], bool]] = ContextVar("hearing", default=lambda: True)


class Guard:
    """A block whose failure is one warning, however often it fails."""

    def __init__(self, switch: str) -> None:
        self._switch = switch
        self._has_warned = False
        self._hears = hearing.get()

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

        def notify(result: Any, /, *args: Any, **kwargs: Any) -> None:
            with self:
                if self._hears():
                    observe(result, *args, **kwargs)

        return _After(notify)


class _After:
    def __init__(self, notify: Callable[..., None]) -> None:
        self.notify = notify

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        self.notify(result, *args, **kwargs)
        return result


@contextlib.contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Send calls through `around(original, ...)`. Patches may be undone in any order.

    They share one wrapper, so the stack is no deeper for any number of runs that observe a call.
    """
    with _patching:
        if vars(owner).get(name) not in _wrappers:
            _wrap(owner, name)
        _, arounds = _wrappers[vars(owner)[name]]
        arounds.append(around)
    try:
        yield
    finally:
        with _patching:
            arounds.remove(around)
            while (top := vars(owner).get(name)) in _wrappers and not _wrappers[top][1]:
                if (below := _wrappers[top][0]) is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, below)


def _wrap(owner: Any, name: str) -> None:
    original, arounds = getattr(owner, name), list[Any]()

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call, observers = original, []
        for around in dict.fromkeys(arounds):
            if type(around) is _After:
                observers.append(around)
            else:
                call = functools.partial(around, call)
        result = call(*args, **kwargs)
        for observer in observers:
            observer.notify(result, *args, **kwargs)
        return result

    if isinstance(owner, ModuleType):  # Pickle looks a function up where it says that it lives.
        wrapper.__module__ = owner.__name__
    _wrappers[wrapper] = vars(owner).get(name, _INHERITED), arounds
    setattr(owner, name, wrapper)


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
