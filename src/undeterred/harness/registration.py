"""Gather a trial's callbacks from its code and its config, and give each a lasting name."""

import importlib
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from undeterred.errors import InvalidExperimentException, suggestion
from undeterred.harness.hooks import blame
from undeterred.system.importing import load_qualified

# Listed here, so that a config's names can be checked without importing PyTorch.
PYTORCH_STOCK = ("LearningRates", "Norms", "ParameterCounts", "Profiler", "WeightAveraging")

Callbacks = Mapping[str, Any] | Iterable[Any]
_Entry = tuple[str | None, Any]


def gather(own: Callbacks, given: Callbacks, config: Mapping[str, Any]) -> dict[str, Any]:
    """One with no name takes its class's, and a number from the second of that class on."""
    entries = [
        *_entries(own, "What build_callbacks returns"),
        *_entries(given, "callbacks"),
        *_configured(config),
    ]
    chosen = {name for name, _ in entries}
    named: dict[str, Any] = {}
    for name, callback in entries:
        if name is None:
            stem = type(callback).__name__
            candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
            name = next(each for each in candidates if each not in named and each not in chosen)
        if name in named:
            raise InvalidExperimentException(f"Two callbacks are named {name!r}. Rename one.")
        named[name] = callback
    return named


def build(class_path: str, args: Mapping[str, Any], name: str | None = None) -> Any:
    """The callback that an entry in a config describes."""
    callback_class = _configured_class(class_path, args)
    try:
        return callback_class(**args)
    except (TypeError, ValueError) as error:
        # As a refusal, since a restart would only meet the same arguments again.
        raise InvalidExperimentException(
            f"The callback {class_path} cannot be built from its args: {error}"
        ) from error
    except Exception as error:
        blame(error, name or callback_class.__name__, "__init__")
        raise


def _configured_class(class_path: str, args: Mapping[str, Any]) -> Any:
    """The class that an entry in a config names, if it takes these arguments."""
    found = load_qualified(class_path) if ":" in class_path else _stock(class_path)
    if not isinstance(found, type):
        raise InvalidExperimentException(f"The callback {class_path} is not a class.")
    signature = inspect.signature(found)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    for name in args:
        if name not in signature.parameters and not takes_any:
            raise InvalidExperimentException(
                f"The callback {class_path} takes no argument {name!r}. "
                + suggestion(name, signature.parameters)
            )
    try:
        signature.bind(**args)
    except TypeError as error:
        raise InvalidExperimentException(
            f"The callback {class_path} cannot be built from its args: {error}."
        ) from None
    return found


def _entries(callbacks: Callbacks, subject: str) -> Iterator[_Entry]:
    if isinstance(callbacks, str) or not isinstance(callbacks, Iterable):
        raise TypeError(f"{subject} must be a list or a dict, not {type(callbacks).__name__}.")
    for item in callbacks.items() if isinstance(callbacks, Mapping) else callbacks:
        yield item if isinstance(item, tuple) else (None, item)


def _configured(config: Mapping[str, Any]) -> Iterator[_Entry]:
    if not config.get("callbacks"):
        return
    from undeterred.config.callbacks import callbacks_in  # Pydantic is slow to import.

    for entry in callbacks_in(config):
        yield entry.name, build(entry.class_path, entry.args, entry.name)


def _stock(name: str) -> Any:
    # They lie in higher layers, so they are imported by name.
    if name in PYTORCH_STOCK:
        return getattr(importlib.import_module("undeterred.pytorch.callbacks"), name)
    module = importlib.import_module("undeterred.callbacks")
    if name not in module.__all__:
        raise InvalidExperimentException(
            f"There is no stock callback {name!r}; write your own as module:Class. "
            + suggestion(name, [*module.__all__, *PYTORCH_STOCK])
        )
    return getattr(module, name)
