"""Keep TensorFlow's traced steps true to a model's Python attributes, and resumable.

A graph has the attributes that it was traced with built into it. Left alone, it would ignore a
layer that a callback has frozen, until a restart traced it again.
"""

import itertools
import logging
from collections.abc import Mapping
from typing import Any

import keras

from undeterred.harness.tensorflow import expose_random_state
from undeterred.keras import _optimizers
from undeterred.keras._state import plain_attributes, set_plain_attribute

logger = logging.getLogger("undeterred.keras")

_Attributes = dict[tuple[int, str], Any]


class TracedStep:
    """A model's train or test step, whose every trace sees the attributes of the last `refresh`."""

    def __init__(self, model: keras.Model, kind: str) -> None:
        self._model = model
        self._kind = kind
        self._step = getattr(model, f"{kind}_step")
        self._seen: _Attributes = {}
        self._function: Any = None
        self._counters: list[Any] = []
        self._saved_counters: list[Any] = []
        self._is_traced = keras.backend.backend() == "tensorflow" and not model.run_eagerly
        if self._is_traced:
            vars(model)[f"{kind}_step"] = self._trace

    def refresh(self) -> None:
        """Have the step traced again if an attribute has changed."""
        if self._is_traced and self._attributes() != self._seen:
            setattr(self._model, f"{self._kind}_function", None)
        self.prepare()

    def prepare(self) -> None:
        """Make the step's function, which a callback may have dropped by compiling again."""
        getattr(self._model, f"make_{self._kind}_function")()
        function = getattr(self._model, f"{self._kind}_function")
        if self._is_traced and function is not self._function:
            self._function, self._seen = function, self._attributes()

    def state(self) -> dict[str, Any]:
        counters = [counter.numpy() for counter in self._counters]
        return {"seen": self._stale(), "random": counters + self._saved_counters[len(counters) :]}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Call it once the model's attributes are restored."""
        if self._is_traced:
            setattr(self._model, f"{self._kind}_function", None)
        self.prepare()
        self._seen |= state["seen"]
        self._saved_counters = state["random"]
        for counter, value in zip(self._counters, self._saved_counters, strict=False):
            counter.assign(value)

    def _trace(self, data: Any) -> Any:
        import tensorflow as tf

        if tf.executing_eagerly():
            return self._step(data)
        now = self._attributes()
        self._set(self._stale())
        before = self._attributes()
        logs = self._step(data)
        for key, value in self._attributes().items():
            if key in before and before[key] == value:
                continue
            if type(before.get(key)) in (int, float):
                logger.warning(
                    "A step changes the attribute %s, but on TensorFlow its Python runs only while "
                    "it is traced. Keep the number in a keras.Variable.",
                    key[1],
                )
            else:  # Set-up that a layer does in its first call.
                now[key] = self._seen[key] = value
        self._set(now)
        places = itertools.count()
        operations = tf.compat.v1.get_default_graph().get_operations()
        expose_random_state(operations, lambda first: self._counter(next(places), first))
        return logs

    def _counter(self, place: int, first: list[int]) -> Any:
        import tensorflow as tf
        from tensorflow.python.ops.resource_variable_ops import ResourceVariable

        if place == len(self._counters):
            value = self._saved_counters[place] if place < len(self._saved_counters) else first
            with tf.init_scope():  # `tf.Variable` would refuse, in any but a first trace.
                self._counters.append(ResourceVariable(value, trainable=False, dtype=tf.int64))
        return self._counters[place]

    def _stale(self) -> _Attributes:
        now = self._attributes() if self._seen else {}
        return {key: value for key, value in self._seen.items() if now.get(key, value) != value}

    def _holders(self) -> list[Any]:
        model = self._model
        losses = [loss for loss in _optimizers.items_of(model.loss) if isinstance(loss, keras.Loss)]
        optimizers = _optimizers.optimizers_of(model).values()
        return [*model._flatten_layers(), *model.weights, *losses, *optimizers]  # noqa: SLF001

    def _attributes(self) -> _Attributes:
        return {
            (place, name): value
            for place, holder in enumerate(self._holders())
            for name, value in plain_attributes(holder).items()
        }

    def _set(self, attributes: _Attributes) -> None:
        holders = self._holders()
        for (place, name), value in attributes.items():
            set_plain_attribute(holders[place], name, value)
