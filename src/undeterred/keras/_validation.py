"""One call of `evaluate`, made from inside `fit`."""

import contextlib
from typing import Any

import keras

from undeterred.harness import Trainer
from undeterred.keras._audience import Audience
from undeterred.keras._feed import Feed
from undeterred.keras._sources import Source


def validate(
    model: keras.Model, source: Source, limit: int | None, trainer: Trainer, audience: Audience
) -> dict[str, Any]:
    """Return the metrics under the names that they are reported by."""
    with contextlib.closing(Feed.for_validation(source, limit)) as feed:
        relay = _Relay(feed, trainer, audience)
        trainer.hooks.fire("on_validate_epoch_start", model)
        audience.tell("on_test_begin", {})
        logs = model.evaluate(feed.for_keras(), callbacks=[relay], verbose=0, return_dict=True)
    trainer.hooks.fire("on_validate_epoch_end", model, relay.outputs)
    reported = {f"val_{name}": value for name, value in logs.items()}
    audience.end_validation(logs, reported)
    return reported


class _Relay(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, feed: Feed, trainer: Trainer, audience: Audience) -> None:
        super().__init__()
        self.outputs: list[Any] = []
        self._feed = feed
        self._fire = trainer.hooks.fire
        self._audience = audience

    def on_test_batch_begin(self, index: int, logs: Any = None) -> None:
        self._batch = self._feed.take()
        if self._batch is not None:  # On TensorFlow, Keras finds the end by running into it.
            self._fire("on_validate_batch_start", self.model, self._batch, index)
            self._fire("on_validate_step_start", self.model, self._batch)
            self._audience.tell("on_test_batch_begin", index, logs)

    def on_test_batch_end(self, index: int, logs: Any = None) -> None:
        self.outputs.append(logs)
        self._audience.tell("on_test_batch_end", index, logs)
        self._fire("on_validate_step_end", self.model, logs, self._batch)
        self._fire("on_validate_batch_end", self.model, logs, self._batch, index)
