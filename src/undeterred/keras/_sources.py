"""The kinds of data that a trial may return, each read in passes that can begin at any batch."""

import abc
import collections
import contextlib
import functools
import inspect
import itertools
import logging
import operator
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from undeterred.errors import InvalidExperimentException
from undeterred.harness.found.state import StateFinder
from undeterred.harness.tensorflow import deterministic_input
from undeterred.keras import _rng
from undeterred.keras._context import TFKerasTrialContext, fit_options

logger = logging.getLogger("undeterred.keras")

END = object()
_OPENING, _READING, _CLOSING, _PEEKING = range(4)

Batches = Generator[Any, None, None]


class Source(abc.ABC):
    """One kind of Keras data, read in passes of batches.

    What a pass draws from the global generators depends only on the seed and its number.
    """

    # Whether a batch can be reached only by reading those before it.
    is_stream = False
    # TensorFlow's description of a batch, where the data comes with one.
    signature: Any = None
    # Set before the first pass.
    finder: StateFinder

    def __init__(self, data: Any, seed: int, shuffle: bool) -> None:
        self._data = data
        self._seed = seed
        self._shuffle = shuffle

    def measure(self) -> int | None:
        """The number of batches that a pass would have now, if that is known."""
        return None

    def begin(self, number: int) -> None:
        """Tell the data that a pass begins."""
        return

    @abc.abstractmethod
    def read(self, number: int, start: int, length: int | None) -> Batches:
        """The batches of a pass that has begun, from `start` on. A stream starts at 0."""

    def end(self, number: int) -> None:
        """Tell the data that a pass is over."""
        return

    def skip(self, passes: int) -> None:
        """Move on whatever these passes would have moved that no checkpoint can hold."""
        return

    def example(self) -> Any:
        """A batch to build a model with, or None if there is none."""
        with contextlib.closing(self.read(0, 0, self.measure())) as batches:
            return next(batches, None)

    def _order(self, number: int, count: int) -> Any:
        generator = np.random.default_rng([self._seed, number])
        return generator.permutation(count) if self._shuffle else np.arange(count)

    def _isolated(self, number: int, stage: int, index: int = 0) -> Any:
        return _rng.isolated(self._seed, number, stage, index)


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

    def measure(self) -> int:
        return int(-(-self._samples // self._batch_size))

    def read(self, number: int, start: int, length: int | None) -> Batches:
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
    """Workers load ahead only while that cannot change what is loaded.

    Threads share the dataset and all generators, so their draws and changes would come in another
    order on each run. The first batch of each pass is loaded without them, and watched.
    """

    def __init__(self, data: Any, seed: int, shuffle: bool, root: str) -> None:
        super().__init__(data, seed, shuffle)
        self._root = root
        self._may_load_ahead = data.workers > 1
        if data.use_multiprocessing:
            logger.warning("use_multiprocessing is ignored: a PyDataset's workers are threads.")

    def measure(self) -> int | None:
        length: int | None = self._data.num_batches
        return length

    def begin(self, number: int) -> None:
        with self._isolated(number, _OPENING):
            self._data.on_epoch_begin()

    def end(self, number: int) -> None:
        with self._isolated(number, _CLOSING):
            self._data.on_epoch_end()

    def example(self) -> Any:
        with self._isolated(0, _PEEKING):
            with contextlib.suppress(Exception):  # It may need what `on_epoch_begin` sets.
                return self._data[0]
            self._data.on_epoch_begin()
            return self._data[0]

    def read(self, number: int, start: int, length: int | None) -> Batches:
        places = itertools.count(start) if length is None else iter(range(start, length))
        order = None if length is None else self._order(number, length)
        turns: Iterator[tuple[int, int]]
        turns = ((place, place if order is None else int(order[place])) for place in places)
        for place, index in itertools.islice(turns, 1):
            batch = self._load(number, place, index, is_watched=self._may_load_ahead)
            before = self._signature() if self._may_load_ahead else None
            yield batch
            if self._may_load_ahead and self._signature() != before:
                self._stop_loading_ahead("changes during an epoch")
        if self._may_load_ahead:
            turns = yield from self._in_threads(number, turns, length)
        for place, index in turns:
            yield self._load(number, place, index)

    def _load(self, number: int, place: int, index: int, *, is_watched: bool = False) -> Any:
        with self._isolated(number, _READING, place):
            before = is_watched and (_rng.signature(), self._signature())
            batch = self._data[index]
            if before and (_rng.signature(), self._signature()) != before:
                self._stop_loading_ahead("draws random numbers or changes as it loads")
        return batch

    def _in_threads(
        self, number: int, turns: Iterator[tuple[int, int]], length: int | None
    ) -> Generator[Any, None, Iterator[tuple[int, int]]]:
        """Return the turns that are left, if the dataset changes under the workers."""
        data, attributes = self._data, list(vars(self._data).values())
        queue: collections.deque[tuple[int, int, Future[Any] | None]] = collections.deque()
        threads = ThreadPoolExecutor(data.workers, thread_name_prefix="PyDataset")
        try:
            while self._may_load_ahead:
                for place, index in itertools.islice(turns, data.max_queue_size + 1 - len(queue)):
                    is_last = index + 1 == length  # It may be padded with random samples.
                    loading = None if is_last else threads.submit(data.__getitem__, index)
                    queue.append((place, index, loading))
                if not queue:
                    break
                place, index, loading = queue.popleft()
                yield self._load(number, place, index) if loading is None else loading.result()
                now = list(vars(data).values())
                if len(now) != len(attributes) or any(map(operator.is_not, now, attributes)):
                    self._stop_loading_ahead("changes during an epoch")
        finally:
            threads.shutdown(cancel_futures=True)
        return itertools.chain([turn[:2] for turn in queue], turns)

    def _signature(self) -> Any:
        roots = ("training data", self._root)  # Validation may share objects with training.
        return self.finder.data_signature(*roots, with_draws=True)

    def _stop_loading_ahead(self, reason: str) -> None:
        self._may_load_ahead = False
        logger.warning(
            "%s %s, so its workers are not used: their order would differ in each run. Draw from "
            "a generator that __getitem__ seeds with the epoch and the index to keep them.",
            type(self._data).__name__,
            reason,
        )


class _Stream(Source):
    """Data that orders itself."""

    is_stream = True

    def read(self, number: int, start: int, length: int | None) -> Batches:
        with self._isolated(number, _OPENING):
            batches = self._open(number)
        for index in itertools.count():
            with self._isolated(number, _READING, index):
                batch = next(batches, END)
            if batch is END:
                return
            yield batch

    @abc.abstractmethod
    def _open(self, number: int) -> Iterator[Any]: ...


class _Generator(_Stream):
    """One endless pass."""

    _peeked: Iterable[Any] = ()

    def example(self) -> Any:
        self._peeked = [*itertools.islice(self.read(0, 0, None), 1)]
        return next(iter(self._peeked), None)

    def _open(self, number: int) -> Iterator[Any]:
        if number:
            raise InvalidExperimentException(
                "The training data's generator has ended, and cannot start again. Make it "
                "endless, or return a keras.utils.PyDataset."
            )
        return itertools.chain(self._peeked, self._data)


class _TorchLoader(_Stream):
    def __init__(self, data: Any, seed: int, shuffle: bool) -> None:
        super().__init__(data, seed, shuffle)
        self._prepare_worker = data.worker_init_fn

    def measure(self) -> int | None:
        with contextlib.suppress(TypeError):  # An IterableDataset need not have a length.
            return len(self._data)
        return None

    def _open(self, number: int) -> Iterator[Any]:
        loader = self._data
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(number)
        # Workers that persist would miss what hooks change, and hold state that is out of reach.
        prepare = functools.partial(_start_worker, self._prepare_worker, self._seed, number)
        settings = {"persistent_workers": False, "worker_init_fn": prepare}
        given = {name: vars(loader)[name] for name in settings}
        vars(loader).update(settings)
        try:
            batches: Iterator[Any] = iter(loader)
        finally:
            vars(loader).update(given)
        if keras.backend.backend() == "torch":
            return batches
        return (_map(np.asarray, batch) for batch in batches)


class _TFDataset(_Stream):
    def __init__(self, data: Any, seed: int, shuffle: bool) -> None:
        super().__init__(data, seed, shuffle)
        self.signature = data.element_spec

    def measure(self) -> int | None:
        return count if (count := int(self._data.cardinality())) >= 0 else None

    def skip(self, passes: int) -> None:
        for number in range(passes):
            self._open(number)  # Each iterator moves the seed of a shuffle on.

    def example(self) -> Any:
        """Zeros where they will do, as reading would move the seed of a shuffle on."""
        tf, parts = sys.modules["tensorflow"], keras.tree.flatten(self.signature)
        if not all(type(p) is tf.TensorSpec and p.shape[1:].is_fully_defined() for p in parts):
            return super().example()
        return _map(
            lambda p: tf.zeros([p.shape[0] or 1, *p.shape[1:]], p.dtype).numpy(), self.signature
        )

    def _open(self, number: int) -> Iterator[Any]:
        is_native = keras.backend.backend() == "tensorflow"
        with deterministic_input(self._data):
            batches: Iterable[Any] = self._data if is_native else self._data.as_numpy_iterator()
            return iter(batches)


def source_of(data: Any, context: TFKerasTrialContext, *, is_training: bool) -> Source:
    use = "training" if is_training else "validation"
    origin = f"build_{use}_data_loader"
    seed, shuffle = context.get_trial_seed(), is_training and fit_options(context).shuffle
    if isinstance(data, keras.utils.PyDataset):
        return _PyDataset(data, seed, shuffle, f"{use} data")
    if (torch := sys.modules.get("torch")) and isinstance(data, torch.utils.data.DataLoader):
        return _TorchLoader(data, seed, shuffle)
    if (tf := sys.modules.get("tensorflow")) and isinstance(data, tf.data.Dataset):
        return _TFDataset(data, seed, shuffle)
    if isinstance(data, tuple) and 1 <= len(data) <= 3:
        return _Arrays(data, seed, shuffle, context.get_per_slot_batch_size(), origin)
    if inspect.isgenerator(data) and is_training:
        return _Generator(data, seed, shuffle)
    raise InvalidExperimentException(
        f"{origin} returned a {type(data).__name__}. It must return (x, y), (x, y, sample_weight), "
        "a keras.utils.PyDataset, a torch.utils.data.DataLoader or a tf.data.Dataset, or for "
        "training an endless generator."
    )


def _start_worker(users: Callable[[int], None] | None, seed: int, number: int, worker: int) -> None:
    """Each worker has a copy of the dataset's generators, which would all draw alike each pass."""
    dataset = sys.modules["torch"].utils.data.get_worker_info().dataset
    # The workers of an iterable dataset may rely on drawing one order, to share it out.
    is_iterable = isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset)
    _rng.reseed(dataset, seed, number, 0 if is_iterable else worker)
    if users is not None:
        users(worker)


def _map(function: Any, structure: Any) -> Any:
    return keras.tree.map_structure(lambda x: None if x is None else function(x), structure)
