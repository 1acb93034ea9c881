"""Save and restore one call of `fit` that a script makes, between its epochs."""

# Keras has no public way to move its data adapters to a later epoch.
# ruff: noqa: SLF001

import hashlib
import inspect
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from undeterred.harness import script_state
from undeterred.keras import _optimizers, _rng, _state
from undeterred.keras._callback_runner import load_progress, named, progress_of
from undeterred.keras._found import KerasStateFinder
from undeterred.keras._state import Start

STATE_FILE = "callback_state"


def variables_of_fit() -> Mapping[str, Any]:
    """The local variables of the `fit` that has called us, or none under a loop of the user's.

    Keras shows a callback neither its data nor the other callbacks.
    """
    frame = inspect.currentframe()
    while frame is not None:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("keras.") and function in ("fit", "evaluate", "predict"):
            return frame.f_locals if function == "fit" else {}
        frame = frame.f_back
    return {}


class ScriptFit:
    """The progress and state of one of a script's calls of `fit`.

    `epochs` is Keras's number for the next epoch, and `steps` counts this fit's batches.
    """

    def __init__(self, model: keras.Model) -> None:
        self.epochs = self.steps = self.steps_before_epoch = self.saved_steps = 0
        self.has_stopped = False
        self.logs: dict[str, Any] = {}
        self._model = model
        self._model_state = _state.ModelState(model)
        self._compiled_rate = _optimizers.rate_of(getattr(model, "optimizer", None))
        self._epochs_trained = 0

    @property
    def build(self) -> str:
        """What is alike in two models that can take the same weights."""
        shapes = repr([tuple(weight.shape) for weight in self._model.weights])
        return f"{type(self._model).__name__} {hashlib.sha256(shapes.encode()).hexdigest()[:16]}"

    def begin(self, epochs: int) -> str:
        """Call this after the other callbacks' `on_train_begin`. It returns the fit's identity."""
        given = variables_of_fit()
        data, validation = given.get("x"), given.get("validation_data")
        self._iterator = given.get("epoch_iterator")
        self._callbacks = given.get("callbacks")
        self._listeners = list(getattr(self._callbacks, "callbacks", ()))
        self._finder = KerasStateFinder(
            self._model,
            {**named(self._listeners), "validation_data": validation},
            data={"x": data},
            known=filter(inspect.isgenerator, (data, validation)),
            is_quiet=True,
        )
        return f"{self.build} {epochs} {_fingerprint(validation)}"

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        self._epochs_trained += 1
        self.logs, self.has_stopped = dict(logs), bool(self._model.stop_training)

    def save(self, folder: Path, **facts: Any) -> None:
        state = {
            "epoch": self.epochs - 1,
            "steps_completed": self.steps,
            "epochs_trained": self._epochs_trained,
            "has_stopped": self.has_stopped,
            "logs": self.logs,
            "rng": _rng.capture(self._model),
            "compiled_rate": self._compiled_rate,
            "model": self._model_state.capture(),
            "callbacks": progress_of(self._listeners),
            **facts,
        }
        (folder / STATE_FILE).write_bytes(pickle.dumps(state))
        script_state.write(folder, 0, {"found": script_state.capture(self._finder)})
        self.saved_steps = self.steps

    def load_model(self, read: Callable[[], None], saved: Mapping[str, Any], start: Start) -> None:
        described = saved.get("model") or {"compiled_rate": saved.get("compiled_rate")}
        self._model_state.load(read, described, start)

    def restore(self, folder: Path, saved: Mapping[str, Any], start: Start) -> None:
        """Restore all but the model and the place in the data."""
        self.epochs = saved["epoch"] + 1
        self.steps = self.saved_steps = saved["steps_completed"]
        self._epochs_trained = saved.get("epochs_trained", self.epochs)
        self.has_stopped, self.logs = saved.get("has_stopped", False), saved.get("logs", {})
        if found := script_state.read(folder, 0):
            self._finder.restore(found["found"], is_fork=start is Start.FORK)
        load_progress(self._listeners, saved.get("callbacks", {}))
        if "rng" in saved:
            _rng.restore(self._model, saved["rng"])

    def pass_over(self, epochs: int) -> None:
        """Move Keras's iterator as these epochs did, reading no more than that takes."""
        if (iterator := self._iterator) is None:
            return
        adapter = iterator.data_adapter
        is_tf_data = type(adapter).__name__ == "TFDatasetAdapter"
        if iterator.steps_per_epoch not in (None, adapter.num_batches):
            # An epoch takes up the data where the last left it.
            for _ in range(epochs):
                with iterator.catch_stop_iteration():
                    for *_, batches in iterator:
                        for _ in range(iterator.steps_per_execution):
                            _draw(batches)
            return
        # Each iterator moves on the seed of a `tf.data` shuffle. Keras makes one as an epoch
        # begins, and one at the end of sized data, which it keeps under `steps_per_epoch`.
        is_kept = iterator.steps_per_epoch is not None
        made = epochs + 1 if is_kept else epochs * (2 if adapter.num_batches else 1)
        if hasattr(adapter, "_epoch"):
            adapter._epoch += epochs  # It seeds Keras's own shuffle.
        for _ in range(made if is_tf_data else is_kept):
            iterator._current_iterator = iter(iterator._get_iterator())

    def end_as_before(self) -> None:
        """Give `on_train_end` the last epoch's logs, though Keras trains none."""
        if (callbacks := self._callbacks) is not None:

            def on_train_end(logs: Any = None) -> None:
                del callbacks.on_train_end
                callbacks.on_train_end(self.logs)

            callbacks.on_train_end = on_train_end


def _fingerprint(data: Any) -> str:
    """A digest of the samples that validation data holds, whatever their order."""
    digest = hashlib.sha256()
    if isinstance(data, keras.utils.PyDataset):
        parts = [value for _, value in sorted(vars(data).items())]
    else:
        parts = keras.tree.flatten(data) if isinstance(data, tuple | list) else []
    for part in parts:
        if isinstance(part, list) and all(isinstance(item, str | Path) for item in part):
            digest.update(repr(sorted(Path(item).name for item in part)).encode())
        elif type(part) is np.ndarray and part.ndim and part.size and part.dtype.kind in "biuf":
            middles = part[(slice(None), *(size // 2 for size in part.shape[1:]))]
            digest.update(np.sort(middles).tobytes())
    return digest.hexdigest()[:16]


def _draw(batches: Any) -> None:
    """PyTorch's trainer is given batches that are read already, and TensorFlow's an iterator."""
    if not isinstance(batches, list):
        next(batches)
