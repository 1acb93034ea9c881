"""Hand batches to Keras in such a way that its hooks know which batch is under way."""

import collections
import contextlib
import gc
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from undeterred.errors import InvalidExperimentException
from undeterred.keras._sources import Source


class Place(NamedTuple):
    """A pass over the data, and how many of its batches have been used."""

    number: int = 0
    used: int = 0


Batches = Generator[tuple[Any, Place], None, None]


class Feed:
    """Batches with two readers, Keras and our hooks. Whichever is ahead loads the next one.

    `place` counts only what the hooks have taken, so what Keras has peeked at is not lost.
    """

    def __init__(self, batches: Batches, place: Place, signature: Any, what: str) -> None:
        self.place = place
        self._batches = batches
        self._signature = signature
        self._for_keras: collections.deque[Any] = collections.deque()
        self._for_hooks: collections.deque[tuple[Any, Place]] = collections.deque()
        self._open_dataset: Any = None
        if not self._load():
            raise InvalidExperimentException(f"The {what} data holds no batches.")

    @classmethod
    def for_training(
        cls, source: Source, start: Place, class_weight: Mapping[int, float] | None
    ) -> "Feed":
        def endless() -> Batches:
            for number in range(start.number):
                source.skip(number)
            for number in itertools.count(start.number):
                used = first = start.used if number == start.number else 0
                for used, batch in enumerate(source.read(number, first), first + 1):
                    yield _weighted(_packed(batch), class_weight), Place(number, used)
                if not used:
                    raise InvalidExperimentException(
                        f"Pass {number + 1} over the training data holds no batches."
                    )

        return cls(endless(), start, source.signature, "training")

    @classmethod
    def for_validation(cls, source: Source, limit: int | None) -> "Feed":
        batches = ((_packed(batch), Place()) for batch in itertools.islice(source.read(0), limit))
        return cls(batches, Place(), source.signature, "validation")

    def upcoming(self) -> Any:
        return self._for_hooks[0][0]

    def take(self) -> Any:
        """The batch that Keras is about to use, or None once there are no more."""
        if not self._for_hooks and not self._load():
            return None
        batch, self.place = self._for_hooks.popleft()
        return batch

    def for_keras(self) -> Any:
        if keras.backend.backend() != "tensorflow":
            return self._generate()
        import tensorflow as tf

        # Keras would read a generator ahead on another thread, which no seeding could tame.
        dataset = tf.data.Dataset.from_generator(self._generate, output_signature=self._describe())
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        self._open_dataset = dataset.with_options(options)
        return self._open_dataset

    def close(self) -> None:
        self._batches.close()
        if self._open_dataset is not None:
            # Keras's iterator is garbage, and TensorFlow logs errors if it outlives its dataset.
            gc.collect()

    def _generate(self) -> Iterator[Any]:
        while self._for_keras or self._load():
            yield self._for_keras.popleft()
        self._open_dataset = None

    def _load(self) -> bool:
        with contextlib.suppress(StopIteration):
            loaded = next(self._batches)
            self._for_hooks.append(loaded)
            self._for_keras.append(loaded[0])
            return True
        return False

    def _describe(self) -> Any:
        """As in Keras, a dimension may vary if it differs between the first two batches."""
        import tensorflow as tf

        def describe(*examples: Any) -> Any:
            if examples[0] is None:
                return tf.type_spec_from_value(None)
            dimensions = list(zip(*(np.shape(example) for example in examples), strict=True))
            shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in dimensions[1:]]
            return tf.TensorSpec([None, *shape], tf.convert_to_tensor(examples[0]).dtype)

        if self._signature is None:
            self._load()
            return keras.tree.map_structure(describe, *self._for_keras)
        known = _packed(self._signature)
        # Weights that `class_weight` added are not in the data's own description.
        return (*known, *map(describe, self.upcoming()[len(known) :]))


def samples_in(batch: Any) -> int:
    return int(next(part for part in keras.tree.flatten(batch) if part is not None).shape[0])


def _packed(batch: Any) -> Any:
    """`(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
    parts = list(batch) if isinstance(batch, tuple | list) else [batch]
    while parts[-1] is None:
        parts.pop()
    return keras.tree.lists_to_tuples(parts)


def _weighted(batch: Any, class_weight: Mapping[int, float] | None) -> Any:
    if not class_weight:
        return batch
    if len(batch) != 2 or keras.tree.is_nested(batch[1]):
        raise InvalidExperimentException(
            "class_weight needs batches of (x, y), with one y and no sample weights."
        )
    labels = keras.ops.convert_to_numpy(batch[1])
    if labels.ndim > 1:
        labels = labels.argmax(-1) if labels.shape[-1] > 1 else labels.squeeze(-1)
    weights = np.ones(labels.shape, keras.config.floatx())
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = weight
    return (*batch, weights)
