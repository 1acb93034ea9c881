"""Record what argparse has parsed, and what it parses later."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from undeterred._masking import Masker
from undeterred.store import records
from undeterred.tracking.capture._patching import Guard, Patch, once_imported, patched
from undeterred.tracking.values import plain

if TYPE_CHECKING:
    from undeterred.tracking._run import Run

# Every other way to parse ends in one of these.
_PARSING_METHODS = ("parse_known_args", "parse_known_intermixed_args")


def watching(run: "Run", wanted: Mapping[str, bool], masker: Masker, *, managed: bool) -> Patch:
    guard = Guard("arguments")
    recorded: dict[str, Any] = {}

    def record(namespace: object) -> None:
        chosen = {k: v for k, v in vars(namespace).items() if wanted.get(k, wanted["*"])}
        if not (values := masker.value(plain(chosen, fallback=_described))):
            return
        if managed:  # Its hyperparameters are the searcher's, and its next attempt is given them.
            recorded.update(values)
            run._append(records.Provenance({"arguments": recorded}))
        else:
            run._append(records.Hparams({"args": values}))

    def patches(argparse: Any) -> list[Patch]:
        around = guard.after(lambda result, /, *_, **__: record(result[0]))
        return [patched(argparse.ArgumentParser, name, around) for name in _PARSING_METHODS]

    if argparse := sys.modules.get("argparse"):
        for namespace in _held_by_callers(argparse.Namespace):
            with guard:
                record(namespace)
    return once_imported("argparse", guard, patches)


def _held_by_callers(kind: type) -> Iterator[object]:
    """From the outermost scope in, so that the nearest has the last word."""
    scopes = [frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe().f_back)]
    scopes.append(vars(sys.modules["__main__"]))
    # Not `isinstance`, which would wake a lazy proxy by asking for its class.
    found = (v for s in reversed(scopes) for v in list(s.values()) if issubclass(type(v), kind))
    return iter({id(namespace): namespace for namespace in found}.values())


def _described(value: Any) -> Any:
    """A subcommand's function or an opened file by its name, which is the same in every run."""
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return plain(name if isinstance(name, str) else str(value))
