"""Gather a trial's callbacks from its code and its config, and give each a lasting name."""

import inspect
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from undeterred.errors import InvalidExperimentException, suggestion
from undeterred.harness.callback import Callback
from undeterred.harness.context import state_of
from undeterred.harness.hooks import Hooks, blame
from undeterred.harness.overrides import overridden_hooks, overrides
from undeterred.harness.trainer import Trainer
from undeterred.system.importing import load_qualified

logger = logging.getLogger("undeterred.harness")

# Listed here, so that a config's names can be checked without importing PyTorch.
PYTORCH_STOCK = ("LearningRates", "Norms", "ParameterCounts", "Profiler", "WeightAveraging")

Callbacks = Mapping[str, Any] | Iterable[Any]
# Returns the classes that a config may name without a module. The layers above supply it, and it
# is called only for a config that lists callbacks, so that no other trial imports them.
Stock = Callable[[], Mapping[str, type]]
_Entry = tuple[str | None, Any]


class NotACallback(InvalidExperimentException, TypeError):
    """An object among the callbacks is not one. A restart would not mend that."""


def stock_in(package: ModuleType) -> dict[str, type]:
    """Return the classes that a package of stock callbacks exports, by name."""
    return {name: getattr(package, name) for name in package.__all__}


def gather(
    own: Callbacks, given: Callbacks, config: Mapping[str, Any], stock: Stock
) -> dict[str, Any]:
    """Return all of a trial's callbacks, by name.

    One with no name takes its class's, and a number from the second of that class on.
    """
    entries = [
        *_entries(own, "What build_callbacks returns"),
        *_entries(given, "callbacks"),
        *_configured(config, stock),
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


def hooks_of(trainer: Trainer) -> Hooks:
    """Check a trainer's callbacks, and return the object that fires their hooks."""
    adapted = {}
    for name, given in trainer.callbacks.items():
        callback = state_of(trainer.context).adapt_callback(given)
        if not isinstance(callback, Callback):
            raise NotACallback(f"The callback {name!r} must be an instance of undeterred.Callback.")
        adapted[name] = callback
    overridden = {name: list(overridden_hooks(callback)) for name, callback in adapted.items()}
    return Hooks(trainer, adapted, overridden)


def warn_of_unfired(hooks: Hooks, unfired: Collection[str], controller_name: str) -> None:
    """Warn of each callback that needs hooks which the trial's controller never fires."""
    for name, callback in hooks.callbacks.items():
        # A stock callback lists there the hooks that it can do without.
        optional = getattr(callback, "_optional_hooks", ())
        needed = (hook for hook in hooks.active if hook in unfired and hook not in optional)
        if idle := ", ".join(hook for hook in needed if overrides(callback, Callback, hook)):
            logger.warning(
                "%s never calls these hooks of the callback %r: %s.", controller_name, name, idle
            )


def build(
    class_path: str, args: Mapping[str, Any], stock: Mapping[str, type], name: str | None = None
) -> Any:
    """Build the callback that an entry in a config describes."""
    callback_class = _configured_class(class_path, args, stock)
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


def _configured_class(class_path: str, args: Mapping[str, Any], stock: Mapping[str, type]) -> Any:
    """The class that an entry in a config names, if it takes these arguments."""
    found = load_qualified(class_path) if ":" in class_path else _stock_class(class_path, stock)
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


def _configured(config: Mapping[str, Any], stock: Stock) -> Iterator[_Entry]:
    if not config.get("callbacks"):
        return
    from undeterred.config.callbacks import callbacks_in  # Pydantic is slow to import.

    for entry in callbacks_in(config):
        yield entry.name, build(entry.class_path, entry.args, stock(), entry.name)


def _stock_class(name: str, stock: Mapping[str, type]) -> type:
    if name in stock:
        return stock[name]
    if name in PYTORCH_STOCK:
        raise InvalidExperimentException(f"{name} needs a PyTorchTrial.")
    raise InvalidExperimentException(
        f"There is no stock callback {name!r}; write your own as module:Class. "
        + suggestion(name, list(dict.fromkeys([*stock, *PYTORCH_STOCK])))
    )
