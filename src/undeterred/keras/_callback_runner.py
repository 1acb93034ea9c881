"""Show a trial's Keras callbacks the epochs that they expect, though `fit` runs only one."""

import collections
import copy
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from undeterred.harness import state_secrets
from undeterred.keras import callbacks

logger = logging.getLogger("undeterred.keras")

# What a callback has learnt so far, for those that have no way of saying so.
_PROGRESS = {
    keras.callbacks.EarlyStopping: ("wait", "best", "best_epoch", "stopped_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best",),
    keras.callbacks.History: ("epoch", "history"),
    (callbacks.EarlyStopping, callbacks.ReduceLROnPlateau): ("test_end_count",),
}


@dataclasses.dataclass
class _Epoch:
    index: int
    samples: int = 0
    totals: dict[str, Any] = dataclasses.field(default_factory=dict)
    is_trained: bool = False

    def add(self, logs: Mapping[str, Any], samples: int) -> None:
        self.samples += samples
        for name, value in logs.items():
            self.totals[name] = self.totals.get(name, 0) + value * samples

    def means(self) -> dict[str, Any]:
        return {name: total / self.samples for name, total in self.totals.items()}


class KerasCallbackRunner:
    """Calls a trial's Keras callbacks, and keeps their state.

    An epoch stays open after its last batch, so that a validation there can join its logs.
    """

    def __init__(self, listeners: Sequence[Any]) -> None:
        if not isinstance(listeners, Sequence) or not all(
            isinstance(listener, keras.callbacks.Callback) for listener in listeners
        ):
            raise TypeError("keras_callbacks must return a list of keras.callbacks.Callback.")
        if any(getattr(listener, "restore_best_weights", False) for listener in listeners):
            logger.warning(
                "restore_best_weights acts after the last checkpoint, and so changes none. "
                "The trial's top_checkpoint() has the best weights."
            )
        self.listeners = list(listeners)
        self._epoch: _Epoch | None = None
        self._last_logs: dict[str, Any] = {}

    def call(self, hook: str, *args: Any) -> None:
        for listener in self.listeners:
            getattr(listener, hook)(*args)

    def call_ours(self, hook: str, *args: Any) -> None:
        for listener in self.listeners:
            if isinstance(listener, callbacks.Callback):
                getattr(listener, hook)(*args)

    def begin_epoch(self, index: int) -> None:
        self._epoch = _Epoch(index)
        self.announce_epoch()

    def announce_epoch(self) -> None:
        assert self._epoch is not None
        self.call("on_epoch_begin", self._epoch.index, {})

    @property
    def is_in_epoch(self) -> bool:
        """Whether any callback has seen an epoch begin, and not end."""
        return self._epoch is not None and bool(self.listeners)

    def end_batch(self, index: int, logs: Mapping[str, Any], samples: int, is_last: bool) -> None:
        assert self._epoch is not None
        self._epoch.add(logs, samples)
        self._epoch.is_trained = is_last
        self.call("on_train_batch_end", index, self._epoch.means())

    def end_validation(self, logs: Mapping[str, Any], reported: Mapping[str, Any]) -> None:
        for listener in self.listeners:
            is_ours = isinstance(listener, callbacks.Callback)
            listener.on_test_end(dict(reported if is_ours else logs))
        self.end_epoch(reported)

    def end_epoch(self, validation: Mapping[str, Any] | None = None) -> None:
        """Does nothing unless an epoch has had its last batch."""
        if self._epoch is not None and self._epoch.is_trained:
            epoch, self._epoch = self._epoch, None
            self._last_logs = {**epoch.means(), **(validation or {})}
            self.call("on_epoch_end", epoch.index, self._last_logs)

    def end_training(self) -> None:
        self.call("on_train_end", self._last_logs)

    def state(self) -> dict[str, Any]:
        epoch = self._epoch and dataclasses.asdict(self._epoch)
        return {"epoch": epoch, "callbacks": progress_of(self.listeners), "logs": self._last_logs}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._epoch = _Epoch(**state["epoch"]) if state["epoch"] else None
        self._last_logs = state.get("logs", {})
        load_progress(self.listeners, state["callbacks"])


def progress_of(listeners: Sequence[Any]) -> dict[str, Any]:
    """What stock callbacks have learnt, and what ours declare."""
    states = {}
    for key, listener in named(listeners).items():
        kinds = (names for kind, names in _PROGRESS.items() if isinstance(listener, kind))
        progress = {name: getattr(listener, name) for names in kinds for name in names}
        own = listener.get_state() if isinstance(listener, callbacks.Callback) else None
        states[key] = (progress, state_secrets.hidden(own))
    return states


def load_progress(listeners: Sequence[Any], states: Mapping[str, Any]) -> None:
    for key, listener in named(listeners).items():
        progress, own = copy.deepcopy(states.get(key, ({}, None)))
        vars(listener).update(progress)
        if own is not None:
            listener.load_state(state_secrets.revealed(own, is_needed=True))


def named(listeners: Sequence[Any]) -> dict[str, Any]:
    """Each callback under its class's name and its number among those of that class."""
    seen: collections.Counter[str] = collections.Counter()
    names = {}
    for listener in listeners:
        name = type(listener).__name__
        seen[name] += 1
        names[f"{name} {seen[name]}"] = listener
    return names
