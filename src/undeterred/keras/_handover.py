"""Hand Keras one batch at a time, so that it can neither peek at the data nor load ahead."""

import contextlib
import gc
import queue
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from undeterred.keras._feed import packed


class _Reshaped(Exception):
    """A batch does not fit the shapes that TensorFlow was told of."""


class _Current(keras.utils.PyDataset):  # type: ignore[misc]
    """Endless, and always gives the same batch until that is replaced."""

    num_batches = None
    batch: Any = None

    def __getitem__(self, index: int) -> Any:
        return self.batch


class Handover:
    """Feeds `fit` one batch at a time.

    `put` a batch before `run`, and the next one at the end of each step.

    `signature` is TensorFlow's description of a batch, where the data comes with one.
    """

    def __init__(self, signature: Any) -> None:
        self._is_tensorflow = keras.backend.backend() == "tensorflow"
        self._known = signature
        self._dataset: Any = None
        self._signature: Any = None
        self._current = _Current()
        self._queue: queue.SimpleQueue[Any] | None = None

    def put(self, batch: Any) -> None:
        self._current.batch = batch
        if self._is_tensorflow:
            before, self._signature = self._signature, describe(batch, self._known, self._signature)
            if self._queue is not None:
                if before != self._signature:
                    raise _Reshaped
                self._queue.put(batch)

    def run(self, loop: Callable[[Any], object]) -> None:
        """Call `fit` with the data, and again whenever the shapes vary in a new way."""
        while True:
            with contextlib.suppress(_Reshaped), self._data() as data:
                loop(data)
                return

    def close(self) -> None:
        if self._dataset is not None:
            # Keras's iterator is garbage, and TensorFlow logs errors if it outlives its dataset.
            gc.collect()

    @contextlib.contextmanager
    def _data(self) -> Iterator[Any]:
        if not self._is_tensorflow:
            yield self._current
            return
        # A queue makes a pipeline wait that a model's own `fit` has extended to load ahead.
        batches = self._queue = queue.SimpleQueue()
        batches.put(self._current.batch)
        self.close()
        self._dataset = one_at_a_time(lambda: iter(batches.get, None), self._signature)
        try:
            yield self._dataset
        finally:
            batches.put(None)
            self._queue = None


def one_at_a_time(batches: Callable[[], Iterator[Any]], signature: Any) -> Any:
    """A `tf.data.Dataset`. Keras would read a plain generator ahead, on another thread."""
    import tensorflow as tf

    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    return dataset.with_options(options)


def describe(batch: Any, known: Any, earlier: Any) -> Any:
    """TensorFlow's signature for a batch, and for those with the `earlier` one, if any.

    `known` is the data's own, if it has one, which lacks the weights that `class_weight` adds.
    """
    import tensorflow as tf

    def describe_part(example: Any, before: Any = None) -> Any:
        if example is None:
            return tf.type_spec_from_value(None)
        shape = np.shape(example)[1:]
        if before is None:
            return tf.TensorSpec([None, *shape], tf.convert_to_tensor(example).dtype)
        sizes = zip(shape, before.shape[1:], strict=True)
        return tf.TensorSpec([None, *(a if a == b else None for a, b in sizes)], before.dtype)

    given = () if known is None else packed(known)
    rest = [parts[len(given) :] for parts in (batch, earlier) if parts is not None]
    return (*given, *keras.tree.map_structure(describe_part, *rest))
