"""Search Keras objects for state, leaving out Keras's own bookkeeping and what it saves itself."""

import functools
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import keras
import numpy as np

# A layer's record of its parts, which is kept by their ids.
from keras.src.utils.tracking import Tracker

from undeterred.harness.found.state import Restored, Snapshot, StateFinder
from undeterred.harness.found.watchers import Entries
from undeterred.harness.tensorflow import opaque_classes
from undeterred.keras import _optimizers

# The private attributes through which a layer's parts are reached.
_PARTS = frozenset(("_layers", "_trainable_variables", "_non_trainable_variables"))
_PARTS |= {"_seed_generators", "_variables"}
_OF_FIT = frozenset(("built", "compiled", "history", "optimizer", "ddp_model", "training"))
_OF_FIT |= {"train_function", "test_function", "predict_function", "train_step", "test_step"}
_OF_FIT |= {"stop_training", "stop_evaluating", "stop_predicting"}
# Keras sets `monitor_op` lazily, and flips the sign of `min_delta` as it does.
_OF_CALLBACKS = frozenset(("_model", "params", "monitor_op"))
_WRITERS = (keras.callbacks.TensorBoard, keras.callbacks.CSVLogger, keras.callbacks.ProgbarLogger)


class KerasStateFinder(StateFinder):
    """A `StateFinder` for a model, its callbacks, and whatever else trains with them."""

    def __init__(
        self,
        model: keras.Model,
        roots: Mapping[str, Any],
        *,
        data: Mapping[str, Any] | None = None,
        known: Iterable[Any] = (),
        declared: Iterable[Any] = (),
        excluded: Collection[str] = (),
        is_quiet: bool = False,
    ) -> None:
        self._layers: list[keras.Layer] = []
        optimizers = _optimizers.optimizers_of(model).values()
        schedules = [vars(optimizer).get("_learning_rate") for optimizer in optimizers]
        variables = [*model.weights, *(v for optimizer in optimizers for v in optimizer.variables)]
        super().__init__(
            {"model": model, **roots, "schedules": schedules},
            data=data,
            models=[model],
            known=[*known, *optimizers, *variables, *(variable.value for variable in variables)],
            opaque=(keras.KerasTensor, keras.DTypePolicy, Tracker, *opaque_classes()),
            declared=declared,
            excluded=excluded,
            views={keras.Optimizer: lambda optimizer: _OptimizerView(optimizer, self._layers)},
            bookkeeping=self._bookkeeping_in,
            is_quiet=is_quiet,
        )

    def restore(self, snapshot: Snapshot, *, is_fork: bool = False) -> Restored:
        """Also undo what a hook that has been called again did to a number or a flag.

        One that goes round, such as a flag that flips each epoch, may be at its first value in the
        snapshot, and so not be there at all.
        """
        for watcher in self._watchers.values():
            if isinstance(watcher, Entries):
                first = {key: watcher.first.get(key) for key in watcher.changes()}
                if plain := {k: v for k, v in first.items() if type(v) in (bool, int, float)}:
                    watcher.apply(plain)
        return super().restore(snapshot, is_fork=is_fork)

    def _read(self, snapshot: Snapshot, is_fork: bool) -> Any:
        """Keras finds the classes of a pickled model by their names."""
        with keras.saving.custom_object_scope({type(x).__name__: type(x) for x in self._layers}):
            return super()._read(snapshot, is_fork)

    def _bookkeeping_in(self, holder: Any) -> Collection[str]:
        if isinstance(holder, keras.Layer):
            self._layers.append(holder)
        kind: type = type(holder)
        return _bookkeeping_of(kind)


class _OptimizerView:
    """An optimizer that the model does not hold, and so is not in its weights file."""

    def __init__(self, optimizer: Any, layers: list[keras.Layer]) -> None:
        self._optimizer = optimizer
        self._layers = layers
        self._initial = _optimizers.initial_settings(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "layout": _optimizers.describe(self._optimizer, self._weights),
            "values": [np.array(variable.numpy()) for variable in self._optimizer.variables],
            "initial": self._initial,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        optimizer, layout = self._optimizer, state["layout"]
        _optimizers.build(optimizer, layout, self._weights)
        _optimizers.load(optimizer, layout, state["values"], self._weights, is_warm_start=False)
        _optimizers.retune(optimizer, state["initial"], self._initial)

    @functools.cached_property
    def _weights(self) -> list[Any]:
        return [weight for layer in self._layers for weight in layer.weights]


@functools.cache
def _bookkeeping_of(kind: type) -> frozenset[str]:
    if issubclass(kind, keras.Layer | keras.Metric):
        private = {name for name in _named_by_libraries(kind) if name.startswith("_")}
        return (_OF_FIT if issubclass(kind, keras.Model) else frozenset(["built"])) | (
            private - _PARTS
        )
    if issubclass(kind, _WRITERS):
        return _OF_CALLBACKS | _named_by_libraries(kind)
    if issubclass(kind, keras.callbacks.Callback):
        return _OF_CALLBACKS | (_named_by_libraries(kind) & {"min_delta"})
    return frozenset()


def _named_by_libraries(kind: type) -> set[str]:
    """The attributes that Keras's or its backend's own code in a class refers to."""
    names: set[str] = set()
    for base in kind.__mro__:
        if base.__module__.startswith(("keras.", "torch.", "tensorflow.")):
            for member in vars(base).values():
                for function in (member, *(getattr(member, n, None) for n in ("fget", "fset"))):
                    if inspect.isfunction(function):
                        names.update(inspect.unwrap(function).__code__.co_names)
    # PyTorch's `Module.__init__` names its attributes in strings.
    return names | {"_modules", "_parameters", "_buffers", "_symbolic_build"}
