"""Find the hooks that a callback overrides, and the methods that were meant as hooks."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

from undeterred.errors import InvalidExperimentException
from undeterred.harness.callback import Callback

_METHODS = [name for name in vars(Callback) if name[0] != "_"]
# Only a controller can fire these two kinds. All other hooks are fired for it.
AROUND_BATCHES = frozenset(
    filter(re.compile("on_(train|validate)_(epoch|batch|step)").match, _METHODS)
)
INSIDE_STEPS = frozenset(
    filter(re.compile("forward|backward|optimizer|scheduler").search, _METHODS)
)
# Near enough for one slip in `finalize`, and too far for `set_lr` to be taken for `setup`.
_LIKENESS = 0.85


def overrides(instance: object, base: type, name: str) -> bool:
    method = getattr(instance, name)
    return getattr(method, "__func__", method) is not getattr(base, name)


def overridden_hooks(callback: Callback) -> Iterator[str]:
    """Yield the hooks that a callback overrides, and raise at one that could not be called."""
    for complaint in misspelt_hooks(callback, _METHODS):
        raise InvalidExperimentException(complaint)
    for hook in _METHODS:
        if not overrides(callback, Callback, hook):
            continue
        # A callback may have had a helper of this name before there was such a hook.
        if hook == "run_validation" and _is_helper(callback, hook):
            continue
        if mistake := _why_uncallable(callback, hook):
            raise InvalidExperimentException(mistake)
        yield hook


def misspelt_hooks(callback: object, hooks: Collection[str]) -> Iterator[str]:
    kind = type(callback)
    for name in dir(kind):
        if name[0] == "_" or name in hooks or not callable(getattr(kind, name, None)):
            continue
        meant = _hook_meant(kind, name, hooks)
        if meant and not _is_helper(callback, name):
            yield (
                f"{kind.__name__}.{name} is not a hook and would never be called. "
                f"Did you mean {meant}?"
            )


def _why_uncallable(callback: Callback, hook: str) -> str | None:
    """Say why a hook cannot be called. Its parameters may have any names."""
    method, title = getattr(callback, hook), f"{type(callback).__name__}.{hook}"
    if inspect.iscoroutinefunction(method) or inspect.isgeneratorfunction(method):
        return f"{title} must be a plain method: with async or yield, its body would never run."
    parameters = _parameters(getattr(Callback, hook))
    try:
        inspect.signature(method, follow_wrapped=False).bind(*parameters[1:])
    except TypeError:
        return f"{title} must take ({', '.join(parameters)})."
    except ValueError:
        pass  # Some built-in functions do not say what they take.
    return None


def _is_helper(callback: object, name: str) -> bool:
    """Return whether another of the class's methods uses this one."""
    for base in type(callback).__mro__:
        for key, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if key != name and inspect.isroutine(function):
                code = getattr(inspect.unwrap(function), "__code__", None)
                if code is not None and name in _names_used(code):
                    return True
    return False


def _hook_meant(kind: type, name: str, hooks: Collection[str]) -> str | None:
    if name.startswith("on_"):
        return difflib.get_close_matches(name, hooks, n=1, cutoff=0)[0]
    near = [hook for hook in hooks if _is_slip_for(name, hook)]
    if f"on_{name}" in hooks and _take_alike(kind, name, f"on_{name}"):
        near.append(f"on_{name}")
    lacking = [hook for hook in near if sum(hook in vars(base) for base in kind.__mro__) < 2]
    return next(iter(difflib.get_close_matches(name, lacking, n=1, cutoff=0)), None)


def _is_slip_for(name: str, hook: str) -> bool:
    written, right = (text.replace("_", "").lower() for text in (name, hook))
    if abs(len(written) - len(right)) > 1:
        return False
    likeness = difflib.SequenceMatcher(None, written, right).ratio()
    return likeness >= _LIKENESS or (written[0] == right[0] and sorted(written) == sorted(right))


def _take_alike(kind: type, name: str, hook: str) -> bool:
    method = getattr(kind, name)
    return inspect.isfunction(method) and _parameters(method) == _parameters(getattr(kind, hook))


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)
        elif isinstance(constant, str):  # As in getattr(self, "name").
            yield constant
