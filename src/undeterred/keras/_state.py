"""What a checkpoint holds of a model, and how much of it a resume, a fork or a warm start takes."""

import contextlib
import enum
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from undeterred.errors import CheckpointNotFound, InvalidExperimentException
from undeterred.harness import unpickling
from undeterred.keras import _optimizers
from undeterred.tracking.values import plain

logger = logging.getLogger("undeterred.keras")

# Keras 3 insists on this ending.
WEIGHTS_ENDING = ".weights.h5"
WEIGHTS_FILE = f"determined-keras-model-weights{WEIGHTS_ENDING}"
STATE_FILE = "keras_state.pkl"
FOUND_STATE_FILE = "keras_found_state.pkl"
_NO_SETTINGS = frozenset(("name", "built", "compiled", "training", "steps_per_execution"))
_NO_SETTINGS |= {"stop_training", "stop_evaluating", "stop_predicting"}
_NO_SETTINGS |= {"train_function", "test_function", "predict_function"}


class Start(enum.Enum):
    """How an attempt relates to its checkpoint. A continued trial counts as a fork."""

    RESUME = enum.auto()
    FORK = enum.auto()
    WARM = enum.auto()


class ModelState:
    """Notes a model's settings as it was built, which tells later changes from new settings."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._optimizer: Any = getattr(model, "optimizer", None)
        self._compile_config = _compile_arguments(model)
        optimizers = _optimizers.optimizers_of(model)
        self._rates = {at: _optimizers.initial_settings(one) for at, one in optimizers.items()}
        self._scalars = {at: float(weight.numpy()) for at, weight in self._scalar_weights().items()}
        self._attributes = self._plain_attributes()

    def capture(self) -> dict[str, Any]:
        """What the weights file does not say."""
        model, first = self._model, self._attributes
        optimizers = _optimizers.optimizers_of(model).items()
        return {
            "optimizers": {at: _optimizers.describe(one, model.weights) for at, one in optimizers},
            "rates": self._rates,
            "scalars": self._scalars,
            "trainable": [weight.trainable for weight in model.weights],
            "attributes": {
                key: (first.get(key), value)
                for key, value in self._plain_attributes().items()
                if key not in first or first[key] != value
            },
            "compiled": self._recompilation(),
        }

    def load(self, read: Callable[[], None], saved: Mapping[str, Any], start: Start) -> None:
        """`read` loads the weights file, and `saved` is what `capture` gave, or less."""
        model = self._model
        if start is not Start.WARM and "attributes" in saved:
            self._recompile(saved["compiled"])
            self._restore_attributes(saved["attributes"], start)
        optimizers = _optimizers.optimizers_of(model)
        layouts = saved.get("optimizers", {})
        trains_the_same = saved.get("trainable") == [weight.trainable for weight in model.weights]
        for at, optimizer in optimizers.items():
            if at in layouts and trains_the_same:
                _optimizers.build(optimizer, layouts[at], model.weights)
            elif optimizer is self._optimizer and not optimizer.built and not layouts:
                optimizer.build(model.trainable_variables)
        with contextlib.ExitStack() as stack:
            for at, optimizer in optimizers.items():
                stack.enter_context(self._loading(optimizer, layouts.get(at), start))
            read()
        if start is not Start.RESUME:
            self._keep_new_scalars(saved.get("scalars", {}))
        if start is Start.FORK:
            self._retune(optimizers, saved)

    @contextlib.contextmanager
    def _loading(
        self, optimizer: Any, layout: Mapping[str, Any] | None, start: Start
    ) -> Iterator[None]:
        """Keras hands each optimizer its part of the weights file through this method."""

        def load_own_variables(store: Any) -> None:
            weights = self._model.weights
            if values := [store[str(index)] for index in range(len(store.keys()))]:
                saved = layout or _optimizers.assumed(optimizer, len(values), weights)
                is_warm_start = start is Start.WARM
                _optimizers.load(optimizer, saved, values, weights, is_warm_start=is_warm_start)

        vars(optimizer)["load_own_variables"] = load_own_variables
        try:
            yield
        finally:
            del vars(optimizer)["load_own_variables"]

    def _retune(self, optimizers: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        for at, optimizer in optimizers.items():
            then, now = saved.get("rates", {}).get(at), self._rates.get(at, {})
            if then is None and optimizer is self._optimizer:
                then = _optimizers.settings_of_rate(saved.get("compiled_rate"))
                if not then and now.items() - _optimizers.initial_settings(optimizer).items():
                    logger.warning("The checkpoint's learning_rate replaces the compiled one.")
            _optimizers.retune(optimizer, then or {}, now)

    def _scalar_weights(self) -> dict[int, Any]:
        """Those that users' own layers do not train, such as the weight of a loss, by place."""
        own = {
            id(weight)
            for layer in self._model._flatten_layers()  # noqa: SLF001
            if not type(layer).__module__.startswith("keras.") or isinstance(layer, keras.Model)
            for weight in layer._non_trainable_variables  # noqa: SLF001
        }
        weights = enumerate(self._model.weights)
        return {place: w for place, w in weights if id(w) in own and not len(w.shape)}

    def _keep_new_scalars(self, then: Mapping[int, float]) -> None:
        for place, weight in self._scalar_weights().items():
            if place in then and self._scalars.get(place, then[place]) != then[place]:
                weight.assign(self._scalars[place])
                logger.info("The trial's new %s replaces the checkpoint's.", weight.path)

    def _holders(self) -> dict[Any, Any]:
        model = self._model
        layers = {("layer", n): layer for n, layer in enumerate(model._flatten_layers())}  # noqa: SLF001
        weights = {("weight", n): weight for n, weight in enumerate(model.weights)}
        return {**layers, **weights, **_optimizers.optimizers_of(model)}

    def _plain_attributes(self) -> dict[tuple[Any, str], Any]:
        """Each layer's and weight's `trainable`, and the optimizers' settings."""
        return {
            (at, name): value
            for at, holder in self._holders().items()
            for name, value in plain_attributes(holder).items()
            if name == "_trainable" or isinstance(holder, keras.Optimizer)
        }

    def _restore_attributes(self, changes: Mapping[Any, tuple[Any, Any]], start: Start) -> None:
        holders = self._holders()
        unchanged = {key: (first, first) for key, first in self._attributes.items()}
        if getattr(self._model, "optimizer", None) is not self._optimizer:  # It has its own.
            unchanged = {key: same for key, same in unchanged.items() if key[1] == "_trainable"}
        for (at, name), (first, value) in {**unchanged, **changes}.items():
            is_new_setting = start is Start.FORK and self._attributes.get((at, name)) != first
            if at in holders and not is_new_setting:
                set_plain_attribute(holders[at], name, value)

    def _recompilation(self) -> dict[str, Any] | None:
        """The arguments of `compile` that a callback has replaced, as when it unfreezes layers."""
        now = {
            **_compile_arguments(self._model),
            "optimizer": getattr(self._model, "optimizer", None),
        }
        if now["optimizer"] is self._optimizer:
            return None
        serialize = keras.saving.serialize_keras_object
        first = {**self._compile_config, "optimizer": None}
        changed = (name for name in now if now[name] is not first.get(name))
        versions = {name: (serialize(now[name]), serialize(first.get(name))) for name in changed}
        return {name: new for name, (new, old) in versions.items() if new != old}

    def _recompile(self, changed: Mapping[str, Any] | None) -> None:
        if changed is None:
            return
        known = keras.tree.flatten([*self._compile_config.values(), self._optimizer])
        named = (part if hasattr(part, "__name__") else type(part) for part in known)
        deserialize = functools.partial(
            keras.saving.deserialize_keras_object,
            custom_objects={part.__name__: part for part in named if part.__module__ != "builtins"},
        )
        try:
            arguments = {name: deserialize(value) for name, value in changed.items()}
        except (TypeError, ValueError) as error:
            raise InvalidExperimentException(
                "The model was compiled again during training, and Keras cannot rebuild what it "
                f"was given. Register that with keras.saving.register_keras_serializable. {error}"
            ) from error
        keras.Model.compile(self._model, **{**self._compile_config, **arguments})


def check_fork(saved: Mapping[str, Any], hparams: Mapping[str, Any]) -> None:
    """Refuse new hyperparameters that may never reach the optimizer."""
    if saved.get("model", {}).get("compiled") is not None and saved["hparams"] != digest_of(
        hparams
    ):
        raise InvalidExperimentException(
            "A callback had compiled the model again by this checkpoint, so new hyperparameters "
            "would not reach its optimizer. Fork from an earlier step, or use a warm start."
        )


def digest_of(hparams: Mapping[str, Any]) -> str:
    """Digest hyperparameters: a checkpoint need only recognise them, and one may be a secret."""
    return hashlib.sha256(
        json.dumps(plain(hparams, fallback=repr), sort_keys=True).encode()
    ).hexdigest()


def plain_attributes(holder: Any) -> dict[str, Any]:
    """The public numbers, flags and names that an object holds, and whether it is trainable."""
    return {
        name: value
        for name, value in vars(holder).items()
        if isinstance(value, bool | int | float | str | np.generic | None)
        and (name == "_trainable" or not (name.startswith("_") or name in _NO_SETTINGS))
    }


def set_plain_attribute(holder: Any, name: str, value: Any) -> None:
    """A layer's `trainable` would set its parts' too. A variable's must reach its tensor."""
    if name == "_trainable" and isinstance(holder, keras.Variable):
        holder.trainable = value
    else:
        vars(holder)[name] = value


def require_weights(path: Path) -> None:
    if not path.is_file():
        raise CheckpointNotFound(
            f"The checkpoint {path.parent} has no {path.name}. Keras 3 cannot read the weights "
            "that Keras 2 saved."
            if any(path.parent.glob("*.index"))
            else f"The checkpoint {path.parent} has no {path.name}."
        )


def read_pickle(path: Path) -> dict[str, Any]:
    """Empty if the checkpoint has no such file."""
    if not path.exists():
        return {}
    with path.open("rb") as file:
        return dict(unpickling.load(file))


def read_weights(model: keras.Model, path: Path) -> None:
    require_weights(path)
    model.load_weights(path)


def _compile_arguments(model: keras.Model) -> dict[str, Any]:
    given = getattr(model, "_compile_config", None)
    return {} if given is None else dict(given.config)
