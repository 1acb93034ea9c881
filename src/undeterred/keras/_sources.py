"""The kinds of data that a trial may return, each read in passes that can begin at any batch."""

import abc
import collections
import contextlib
import itertools
import logging
import sys
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from undeterred.errors import InvalidExperimentException
from undeterred.keras._context import TFKerasTrialContext
from undeterred.keras._rng import isolated

logger = logging.getLogger("undeterred.keras")

_END = object()
_OPENING, _READING, _CLOSING = range(3)


class Source(abc.ABC):
    """What a pass draws from the global generators depends only on the seed and its number."""

    length: int | None = None
    # TensorFlow's description of a batch, where the data comes with one.
    signature: Any = None

    def __init__(self, data: Any, seed: int, shuffle: bool) -> None:
        self._data = data
        self._seed = seed
        self._shuffle = shuffle

    @abc.abstractmethod
    def read(self, number: int, start: int = 0) -> Generator[Any, None, None]:
        """The batches of one pass, but for the first `start`."""

    def skip(self, number: int) -> None:
        """Leave the data as this pass would have, if it keeps state between passes."""
        return

    def _order(self, number: int, count: int) -> Any:
        generator = np.random.default_rng([self._seed, number])
        return generator.permutation(count) if self._shuffle else np.arange(count)

    def _isolated(self, number: int, stage: int, index: int = 0) -> Any:
        return isolated(self._seed, number, stage, index)

    def _each_isolated(self, batches: Iterator[Any], number: int, start: int) -> Iterator[Any]:
        for index in itertools.count(start):
            with self._isolated(number, _READING, index):
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch


class _Arrays(Source):
    def __init__(self, data: Any, seed: int, shuffle: bool, batch_size: int, origin: str) -> None:
        super().__init__(_map(np.asarray, tuple(data)), seed, shuffle)
        sizes = {part.shape[:1] for part in keras.tree.flatten(self._data) if part is not None}
        if len(sizes) != 1 or () in sizes:
            raise InvalidExperimentException(
                f"{origin} must return arrays that have one row for each sample, but their "
                f"lengths are {sorted(size[0] if size else 0 for size in sizes)}."
            )
        ((self._samples,),) = sizes
        self._batch_size = batch_size
        self.length = -(-self._samples // batch_size)

    def read(self, number: int, start: int = 0) -> Generator[Any, None, None]:
        order, size = self._order(number, self._samples), self._batch_size
        for first in range(start * size, self._samples, size):
            yield self._rows(order[first : first + size])

    def _rows(self, indices: Any) -> Any:
        def take(array: Any) -> Any:
            rows = array[indices]
            return (
                rows.astype(keras.config.floatx(), copy=False) if rows.dtype.kind == "f" else rows
            )

        return _map(take, self._data)


class _PyDataset(Source):
    def __init__(self, data: Any, seed: int, shuffle: bool) -> None:
        super().__init__(data, seed, shuffle)
        self.length = data.num_batches
        if data.use_multiprocessing:
            logger.warning("use_multiprocessing is ignored: a PyDataset's workers are threads.")

    def read(self, number: int, start: int = 0) -> Generator[Any, None, None]:
        with self._epoch(number):
            indices: Iterable[int] = itertools.count(start)
            if (length := self._data.num_batches) is not None:
                indices = self._order(number, length)[start:].tolist()
            if self._data.workers > 1:
                yield from self._in_threads(indices)
            else:
                yield from self._each_isolated((self._data[i] for i in indices), number, start)

    def skip(self, number: int) -> None:
        with self._epoch(number):
            pass

    @contextlib.contextmanager
    def _epoch(self, number: int) -> Iterator[None]:
        with self._isolated(number, _OPENING):
            self._data.on_epoch_begin()
        yield
        with self._isolated(number, _CLOSING):
            self._data.on_epoch_end()

    def _in_threads(self, indices: Iterable[int]) -> Iterator[Any]:
        with ThreadPoolExecutor(self._data.workers, thread_name_prefix="PyDataset") as threads:
            loading = (threads.submit(self._data.__getitem__, index) for index in indices)
            queue = collections.deque(itertools.islice(loading, max(self._data.max_queue_size, 1)))
            while queue:
                queue.extend(itertools.islice(loading, 1))
                yield queue.popleft().result()


class _Stream(Source):
    """Data that orders itself, and so reaches a batch only by reading those before it."""

    def read(self, number: int, start: int = 0) -> Generator[Any, None, None]:
        with self._isolated(number, _OPENING):
            batches = self._open(number)
        yield from itertools.islice(self._each_isolated(batches, number, 0), start, None)

    @abc.abstractmethod
    def _open(self, number: int) -> Iterator[Any]: ...


class _TorchLoader(_Stream):
    def __init__(self, data: Any, seed: int, shuffle: bool) -> None:
        super().__init__(data, seed, shuffle)
        with contextlib.suppress(TypeError):  # An IterableDataset need not have a length.
            self.length = len(data)

    def _open(self, number: int) -> Iterator[Any]:
        if hasattr(self._data.sampler, "set_epoch"):
            self._data.sampler.set_epoch(number)
        batches: Iterator[Any] = iter(self._data)
        if keras.backend.backend() == "torch":
            return batches
        return (_map(np.asarray, batch) for batch in batches)


class _TFDataset(_Stream):
    def __init__(self, data: Any, seed: int, shuffle: bool) -> None:
        super().__init__(data, seed, shuffle)
        count = int(data.cardinality())
        self.length = count if count >= 0 else None
        self.signature = data.element_spec

    def skip(self, number: int) -> None:
        self._open(number)  # Each iterator moves the seed of a shuffle on.

    def _open(self, number: int) -> Iterator[Any]:
        is_native = keras.backend.backend() == "tensorflow"
        batches: Iterable[Any] = self._data if is_native else self._data.as_numpy_iterator()
        return iter(batches)


def source_of(data: Any, context: TFKerasTrialContext, origin: str, *, shuffle: bool) -> Source:
    """`origin` names the method that returned the data."""
    seed = context.get_trial_seed()
    if isinstance(data, keras.utils.PyDataset):
        return _PyDataset(data, seed, shuffle)
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.utils.data.DataLoader):
        return _TorchLoader(data, seed, shuffle)
    if (tf := sys.modules.get("tensorflow")) and isinstance(data, tf.data.Dataset):
        return _TFDataset(data, seed, shuffle)
    if isinstance(data, tuple) and 1 <= len(data) <= 3:
        return _Arrays(data, seed, shuffle, context.get_per_slot_batch_size(), origin)
    raise InvalidExperimentException(
        f"{origin} returned a {type(data).__name__}. It must return (x, y), (x, y, sample_weight), "
        "a keras.utils.PyDataset, a torch.utils.data.DataLoader or a tf.data.Dataset."
    )


def _map(function: Any, structure: Any) -> Any:
    return keras.tree.map_structure(lambda x: None if x is None else function(x), structure)
