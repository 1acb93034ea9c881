"""One call of `evaluate`, made from inside `fit`."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import keras

from undeterred.errors import InvalidExperimentException
from undeterred.harness import Trainer
from undeterred.keras._callback_runner import KerasCallbackRunner
from undeterred.keras._feed import packed
from undeterred.keras._handover import describe, one_at_a_time
from undeterred.keras._sources import Source
from undeterred.keras._tracing import TracedStep


class Validator:
    """Runs a trial's validations. `count` is the number that it has made."""

    def __init__(
        self, model: keras.Model, source: Source, trainer: Trainer, runner: KerasCallbackRunner
    ) -> None:
        self.count = 0
        self.step = TracedStep(model, "test")
        self._model = model
        self._source = source
        self._trainer = trainer
        self._runner = runner
        self._has_loaded = False

    def validate(self, limit: int | None) -> dict[str, Any]:
        """Return the metrics under the names that they are reported by."""
        model, hooks = self._model, self._trainer.hooks
        hooks.fire("on_validate_epoch_start", model)
        self._runner.call("on_test_begin", {})
        self.step.refresh()
        with contextlib.closing(self._read(limit)) as batches:
            relay = _Relay(batches, self._trainer, self._runner)
            data = relay.for_keras(self._source.signature)
            logs = model.evaluate(data, callbacks=[relay], verbose=0, return_dict=True)
        self.count += 1
        hooks.fire("on_validate_epoch_end", model, relay.outputs)
        reported = {f"val_{name}": value for name, value in logs.items()}
        self._runner.end_validation(logs, reported)
        return reported

    def resume(self, count: int) -> None:
        self.count = count
        self._source.skip(count)

    def _read(self, limit: int | None) -> Any:
        source = self._source
        source.begin(0)
        with contextlib.closing(source.read(0, 0, source.measure())) as whole:
            batches = map(packed, itertools.islice(whole, limit))
            with contextlib.ExitStack() as stack:
                if not self._has_loaded:
                    self._has_loaded = True
                    stack.enter_context(source.finder.first_call(may_cache=True))
                first = next(batches, None)
            if first is None:
                raise InvalidExperimentException("The validation data holds no batches.")
            yield first
            yield from batches
        source.end(0)


class _Relay(keras.callbacks.Callback):  # type: ignore[misc]
    """Shares the batches between Keras and our hooks. Whichever is ahead loads the next one."""

    def __init__(
        self, batches: Iterator[Any], trainer: Trainer, runner: KerasCallbackRunner
    ) -> None:
        super().__init__()
        self.outputs: list[Any] = []
        self._batches = batches
        self._for_keras: collections.deque[Any] = collections.deque()
        self._for_hooks: collections.deque[Any] = collections.deque()
        self._fire = trainer.hooks.fire
        self._runner = runner

    def for_keras(self, known: Any) -> Any:
        """As in Keras, a dimension may vary if it differs between the first two batches."""
        self._load()
        self._load()
        if keras.backend.backend() != "tensorflow":
            return self._generate()
        signature = None
        for batch in self._for_keras:
            signature = describe(batch, known, signature)
        return one_at_a_time(self._generate, signature)

    def on_test_batch_begin(self, index: int, logs: Any = None) -> None:
        # On TensorFlow, Keras finds the end by running into it.
        if self._for_hooks or self._load():
            self._batch = self._for_hooks.popleft()
            self._fire("on_validate_batch_start", self.model, self._batch, index)
            self._fire("on_validate_step_start", self.model, self._batch)
            self._runner.call("on_test_batch_begin", index, logs)

    def on_test_batch_end(self, index: int, logs: Any = None) -> None:
        self.outputs.append(logs)
        self._runner.call("on_test_batch_end", index, logs)
        self._fire("on_validate_step_end", self.model, logs, self._batch)
        self._fire("on_validate_batch_end", self.model, logs, self._batch, index)

    def _generate(self) -> Iterator[Any]:
        while self._for_keras or self._load():
            yield self._for_keras.popleft()

    def _load(self) -> bool:
        if (batch := next(self._batches, None)) is not None:
            self._for_hooks.append(batch)
            self._for_keras.append(batch)
        return batch is not None
