"""Record what argparse has parsed, and what it parses later."""

import argparse
import contextlib
import inspect
import io
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

from undeterred._masking import Masker
from undeterred.store.intake import records
from undeterred.tracking import _hparams
from undeterred.tracking.capture._patching import Guard, patched

if TYPE_CHECKING:
    from undeterred.tracking._run import Run

# Every other way to parse ends in one of these.
_PARSING_METHODS = ("parse_known_args", "parse_known_intermixed_args")


@contextlib.contextmanager
def watching(
    run: "Run", wanted: Mapping[str, bool], masker: Masker, *, managed: bool
) -> Iterator[None]:
    guard = Guard("arguments")
    recorded: dict[str, Any] = {}

    def record(namespace: object) -> None:
        chosen = {k: _by_name(v) for k, v in vars(namespace).items() if wanted.get(k, wanted["*"])}
        if not (values := masker.value(_hparams.as_dict(chosen))):
            return
        if managed:  # Its hyperparameters are the searcher's, and its next attempt is given them.
            recorded.update(values)
            run._append(records.Provenance({"arguments": recorded}))
        else:
            run._append(records.Hparams({"args": values}))

    for namespace in _held_by_callers():
        with guard:
            record(namespace)
    around = guard.after(lambda result, /, *_, **__: record(result[0]))
    with contextlib.ExitStack() as stack:
        for name in _PARSING_METHODS:
            stack.enter_context(patched(argparse.ArgumentParser, name, around))
        yield


def _held_by_callers() -> list[argparse.Namespace]:
    """From the outermost scope in, so that the nearest has the last word."""
    scopes = [_variables(frame) for frame, _ in traceback.walk_stack(sys._getframe().f_back)]
    scopes.append(list(vars(sys.modules["__main__"]).values()))
    values = (value for scope in reversed(scopes) for value in scope)
    # Not `isinstance`, which would wake a lazy proxy by asking for its class.
    return list({id(v): v for v in values if issubclass(type(v), argparse.Namespace)}.values())


def _variables(frame: FrameType) -> list[Any]:
    """Before Python 3.13 a function's frame keeps the copy that is made of its variables.

    That would keep a model alive after `del`, so it is emptied, unless `locals()` gave it out.
    """
    scope = frame.f_locals
    values = list(scope.values())
    is_a_copy = type(scope) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_a_copy and sys.getrefcount(scope) == 3:  # The frame's, ours and the call's.
        scope.clear()
    return values


def _by_name(value: Any) -> Any:
    """A subcommand's function or an opened file by its name, which is the same in every run."""
    if isinstance(value, io.IOBase):
        return getattr(value, "name", value)
    return getattr(value, "__qualname__", value) if callable(value) else value
