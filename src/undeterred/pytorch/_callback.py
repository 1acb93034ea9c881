"""Determined's callback for PyTorch trials, as an adapter on `undeterred.Callback`."""

import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from undeterred.harness import Callback
from undeterred.harness.overrides import misspelt_hooks, overrides
from undeterred.pytorch._updates import parameters_of

logger = logging.getLogger("undeterred.pytorch")


class PyTorchCallback:
    """Determined's callback for a `PyTorchTrial`. Hooks run on every rank, unless marked."""

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        """Called first, with the `first_batch_idx` and the `checkpoint_uuid` to start from."""

    def on_checkpoint_load_start(self, checkpoint: dict[str, Any]) -> None:
        """Called before a `checkpoint` is loaded. Changes to it take effect."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back the `state_dict` that a checkpoint holds for this callback."""

    def on_training_start(self) -> None:
        """Called once any checkpoint is loaded, before training or validating."""

    def on_training_epoch_start(self, epoch_idx: int) -> None:
        """Called before the first batch of the epoch `epoch_idx`."""

    def on_before_optimizer_step(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Called with an optimizer's `parameters` before they are clipped and stepped."""

    def on_training_epoch_end(self, epoch_idx: int) -> None:
        """Called after the last batch of the epoch `epoch_idx`."""

    def on_training_workload_end(
        self, avg_metrics: dict[str, Any], batch_metrics: list[dict[str, Any]]
    ) -> None:
        """Called after each training report, with its `avg_metrics` and `batch_metrics`."""

    def on_validation_start(self) -> None:
        """Called before the trial validates."""

    def on_validation_step_start(self) -> None:
        """The older name of `on_validation_start`."""

    def on_validation_epoch_start(self) -> None:
        """Called before a validation's first batch. Only with `evaluate_batch`."""

    def on_validation_epoch_end(self, outputs: list[dict[str, Any]]) -> None:
        """Called with the `outputs` of this rank's batches. Only with `evaluate_batch`."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        """Called before the reduced `metrics` are reported, with the chief's changes to them."""

    def on_validation_step_end(self, metrics: dict[str, Any]) -> None:
        """The older name of `on_validation_end`, with the same `metrics`."""

    def state_dict(self) -> dict[str, Any]:
        """Return what to keep in a checkpoint. Chief only."""
        return {}

    def on_checkpoint_save_start(self, checkpoint: dict[str, Any]) -> None:
        """Called before a `checkpoint` is saved, with any changes made to it. Chief only."""

    def on_checkpoint_end(self, checkpoint_dir: str) -> None:
        """The older name of `on_checkpoint_write_end`, with the same `checkpoint_dir`."""

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        """Called once `checkpoint_dir` is written. Files added now are stored. Chief only."""

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        """Called once the checkpoint `uuid` can be listed."""

    def on_trial_shutdown(self) -> None:
        """Called last, even after an error, in the reverse order of the callbacks."""


def _with_numpy_values(batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Determined hands these hooks NumPy values, so code calls `.item()` on them."""
    return [
        {name: np.asarray(v)[()] if isinstance(v, int | float) else v for name, v in batch.items()}
        for batch in batches
    ]


# For each of its hooks: the hook of `Callback` that calls it, and how the arguments translate.
_TRANSLATIONS: dict[str, tuple[str, Callable[..., tuple[Any, ...]]]] = {
    "on_trial_startup": ("setup", lambda t: (t.global_step, t.checkpoint_uuid)),
    "on_checkpoint_load_start": ("preprocess_checkpoint", lambda _, state: (state,)),
    "on_training_start": ("on_fit_start", lambda *_: ()),
    "on_training_epoch_start": ("on_train_epoch_start", lambda _, model, epoch: (epoch,)),
    "on_before_optimizer_step": ("on_before_optimizer_step", lambda _, m, o: (parameters_of(o),)),
    "on_training_epoch_end": ("on_train_epoch_end", lambda _, model, epoch: (epoch,)),
    "on_training_workload_end": ("on_train_metrics", lambda _, a, b: (a, _with_numpy_values(b))),
    "on_validation_step_start": ("on_validate_start", lambda *_: ()),
    "on_validation_start": ("on_validate_start", lambda *_: ()),
    "on_validation_epoch_start": ("on_validate_epoch_start", lambda *_: ()),
    "on_validation_epoch_end": ("on_validate_epoch_end", lambda _, m, o: (_with_numpy_values(o),)),
    "on_validation_step_end": ("on_validate_metrics", lambda _, metrics: (metrics,)),
    "on_validation_end": ("on_validate_metrics", lambda _, metrics: (metrics,)),
    "on_checkpoint_save_start": ("on_save_checkpoint", lambda _, state: (state,)),
    "on_checkpoint_end": ("on_after_save_checkpoint", lambda _, path: (str(path),)),
    "on_checkpoint_write_end": ("on_after_save_checkpoint", lambda _, path: (str(path),)),
    "on_checkpoint_upload_end": ("on_checkpoint_stored", lambda _, uuid: (uuid,)),
    "on_trial_shutdown": ("finalize", lambda: ()),
    "state_dict": ("state_dict", lambda: ()),
    "load_state_dict": ("load_state_dict", lambda state: (state,)),
}


def adapt(callback: PyTorchCallback) -> Callback:
    """A `Callback` that has just the hooks which this one overrides."""
    # Only a warning: such a callback ran under Determined, where the method did nothing either.
    for complaint in misspelt_hooks(callback, _TRANSLATIONS):
        logger.warning(complaint)
    calls: dict[str, list[Callable[..., Any]]] = {}
    for name, (hook, translate) in _TRANSLATIONS.items():
        if overrides(callback, PyTorchCallback, name):
            calls.setdefault(hook, []).append(
                _translating(name, getattr(callback, name), translate)
            )
    adapter = Callback()
    for hook, methods in calls.items():
        setattr(adapter, hook, _in_turn(methods))
    return adapter


def _translating(
    name: str, method: Callable[..., Any], translate: Callable[..., tuple[Any, ...]]
) -> Callable[..., Any]:
    if name == "on_training_epoch_start" and not inspect.signature(method).parameters:
        return lambda *_: method()
    if name == "on_checkpoint_upload_end":
        return lambda _, uuid: method(uuid=uuid)
    return lambda *args: method(*translate(*args))


def _in_turn(methods: list[Callable[..., Any]]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        *_, last = (method(*args) for method in methods)
        return last

    return call
