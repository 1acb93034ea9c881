"""Load an optimizer's state without undoing the settings that it has been given since.

Keras saves an optimizer as a row of unnamed variables, the rate and the step among them, and skips
them all if their number differs. So a checkpoint also says what each of them is.
"""

# Keras has no public way to a model's layers or an optimizer's variables.
# ruff: noqa: SLF001

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

logger = logging.getLogger("undeterred.keras")

# The attribute that holds a variable, and its place there.
_Key = tuple[str, int]
_STEP, _RATE = ("_iterations", 0), ("_learning_rate", 0)
_AVERAGES, _ACCUMULATED = "_model_variables_moving_average", "_accumulated_gradients"
# Nadam's bias correction, which belongs with its moments.
_MOMENT_PRODUCT = "_u_product"


def optimizers_of(model: keras.Model) -> dict[str, Any]:
    """Those that the model's weights file holds, such as a GAN's two, by where they are."""
    found: dict[int, tuple[str, Any]] = {}

    def search(where: str, holder: Any) -> None:
        for name, value in _attributes(holder):
            for index, item in enumerate(items_of(value)):
                if isinstance(item, keras.Optimizer) and id(item) not in found:
                    found[id(item)] = (f"{where}.{name}.{index}", item)
                    search(*found[id(item)])

    for index, layer in enumerate(model._flatten_layers()):
        search(str(index), layer)
    return dict(found.values())


def items_of(value: Any) -> Sequence[Any]:
    """What an attribute holds, by itself or in a container."""
    if isinstance(value, Mapping):
        return list(value.values())
    return value if isinstance(value, list | tuple) else [value]


def rate_of(optimizer: Any) -> float | None:
    """Return an optimizer's learning rate, or None under a schedule."""
    rate = getattr(optimizer, "learning_rate", None)
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None


def initial_settings(optimizer: Any) -> dict[_Key, float]:
    """The scalars of an optimizer that has yet to be loaded or stepped."""
    own = ((key, variable) for key, variable in _keyed(optimizer) if key and key != _STEP)
    return {key: float(variable.numpy()) for key, variable in own if _is_setting(key, variable)}


def describe(optimizer: Any, weights: Sequence[Any]) -> dict[str, Any]:
    """What `load` needs beside the values. `weights` must be the same list there."""
    return {
        "class": type(optimizer).__name__,
        "weights": _places(optimizer, weights) if optimizer.built else None,
        "keys": [key for key, _ in _keyed(optimizer)],
        "untracked": {key: np.array(variable.numpy()) for key, variable in _untracked(optimizer)},
        "head_start": getattr(vars(optimizer).get("_backend_update_step"), "steps", 0),
    }


def build(optimizer: Any, saved: Mapping[str, Any], weights: Sequence[Any]) -> None:
    """Build it for the weights that it had, whichever are trainable now."""
    if not optimizer.built and (places := saved["weights"]) is not None and None not in places:
        optimizer.build([weights[place] for place in places])


def load(
    optimizer: Any,
    saved: Mapping[str, Any],
    values: Sequence[Any],
    weights: Sequence[Any],
    *,
    is_warm_start: bool,
) -> None:
    """Load what was saved. A warm start takes only the moments, and counts from step 0."""
    stored = {key: value for key, value in zip(saved["keys"], values, strict=True) if key}
    stored |= saved["untracked"]
    step = int(stored[_STEP][()])
    fits = saved["class"] == type(optimizer).__name__ and saved["weights"] in (
        None,
        _places(optimizer, weights),
    )
    if not fits:
        logger.info("The optimizer is not like the checkpoint's, so its moments start afresh.")
    for key, variable in (*_keyed(optimizer), *_untracked(optimizer)):
        if key is None:
            continue
        is_moment = key != _STEP and key[0] != _ACCUMULATED and not _is_setting(key, variable)
        is_wanted = is_moment if is_warm_start else True
        if key in stored and is_wanted and (fits or key == _STEP):
            variable.assign(stored[key][()])
        elif key[0] == _AVERAGES:
            variable.assign(optimizer._trainable_variables[key[1] - 1])
    updates = step // (optimizer.gradient_accumulation_steps or 1)
    behind_moments = updates + saved["head_start"] if fits else 0
    _give_head_start(optimizer, behind_moments - (0 if is_warm_start else updates))


def retune(optimizer: Any, then: Mapping[_Key, float], now: Mapping[_Key, float]) -> None:
    """Apply a fork's changed settings. A rate that callbacks have changed keeps its share."""
    for key, variable in _keyed(optimizer):
        if key and key in then and key in now and then[key] != now[key]:
            share = float(variable.numpy()) / then[key] if key == _RATE and then[key] else 1
            variable.assign(now[key] * share)
            logger.info("The trial's new %s replaces the checkpoint's.", key[0].lstrip("_"))


def assumed(optimizer: Any, count: int, weights: Sequence[Any]) -> dict[str, Any]:
    """A description of `count` variables that came with none: the optimizer's own, if it fits."""
    described = {**describe(optimizer, weights), "untracked": {}}
    if len(described["keys"]) == count:
        return described
    return {**described, "class": None, "keys": [_STEP, *[None] * (count - 1)]}


def settings_of_rate(rate: float | None) -> dict[_Key, float]:
    return {} if rate is None else {_RATE: rate}


class _HeadStart:
    """An optimizer's update, which sees the step count that its moments have behind them.

    Keras has one count for schedules and for bias correction. Under the count of a warm start,
    Adam would correct moments that need none, and take steps as small as a sixth of its rate.
    """

    def __init__(self, optimizer: Any, steps: int) -> None:
        self._optimizer = optimizer
        self.steps = steps

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        optimizer = self._optimizer
        batches = self.steps * (optimizer.gradient_accumulation_steps or 1)
        optimizer._iterations.assign_add(batches)
        type(optimizer)._backend_update_step(optimizer, *args, **kwargs)
        optimizer._iterations.assign_sub(batches)


def _give_head_start(optimizer: Any, steps: int) -> None:
    vars(optimizer).pop("_backend_update_step", None)
    if steps:
        vars(optimizer)["_backend_update_step"] = _HeadStart(optimizer, steps)


def _is_setting(key: _Key, variable: Any) -> bool:
    return key[1] == 0 and not len(variable.shape) and key[0] != _MOMENT_PRODUCT


def _attributes(holder: Any) -> list[tuple[str, Any]]:
    """List an object's attributes, without TensorFlow's own record of them."""
    return [(name, value) for name, value in vars(holder).items() if not name.startswith("_self_")]


def _places(optimizer: Any, weights: Sequence[Any]) -> list[int | None]:
    places = {id(weight): place for place, weight in enumerate(weights)}
    return [places.get(id(weight)) for weight in optimizer._trainable_variables]


def _keyed(optimizer: Any) -> Iterator[tuple[_Key | None, Any]]:
    """Its variables in Keras's order. Those of an optimizer inside it have no key."""
    keys: dict[int, _Key] = {id(v): ("", n + 1) for n, v in enumerate(optimizer._variables)}
    keys |= {id(variable): key for key, variable in _held(optimizer)}
    return ((keys.get(id(variable)), variable) for variable in optimizer.variables)


def _untracked(optimizer: Any) -> Iterator[tuple[_Key, Any]]:
    """The variables that Keras does not save, such as Nadam's bias correction."""
    tracked = set(map(id, optimizer.variables))
    return ((key, variable) for key, variable in _held(optimizer) if id(variable) not in tracked)


def _held(optimizer: Any) -> Iterator[tuple[_Key, Any]]:
    """Places in a container count from 1, which tells a scalar weight's moment from a setting."""
    for name, value in _attributes(optimizer):
        if name not in ("_variables", "_trainable_variables"):
            first = 0 if isinstance(value, keras.Variable) else 1
            for place, item in enumerate(items_of(value), first):
                if isinstance(item, keras.Variable):
                    yield (name, place), item
