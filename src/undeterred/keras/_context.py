"""What a Keras trial is handed."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, TypeVar, cast

from undeterred.harness import TrialContext
from undeterred.harness.context import ContextState, state_of

logger = logging.getLogger("undeterred.keras")

_Wrapped = TypeVar("_Wrapped")
_UNCHANGED: Any = object()


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The options that `configure_fit` sets."""

    verbose: bool = True
    class_weight: Mapping[int, float] | None = None
    shuffle: bool = True
    validation_steps: int | None = None


class _KerasContextState(ContextState):
    fit_options = FitOptions()


class TFKerasTrialContext(TrialContext):
    """The context of a `TFKerasTrial`, which trains on one slot."""

    _state_class = _KerasContextState
    _state: _KerasContextState

    def wrap_model(self, model: _Wrapped) -> _Wrapped:
        """Return the `model` as it is."""
        return model

    def wrap_optimizer(self, optimizer: _Wrapped) -> _Wrapped:
        """Return the `optimizer` as it is."""
        return optimizer

    def wrap_dataset(self, dataset: _Wrapped, shard_dataset: bool = True) -> _Wrapped:
        """Return the `dataset` as it is. With one slot, `shard_dataset` has no effect."""
        return dataset

    def configure_fit(
        self,
        verbose: bool | None = None,
        class_weight: Mapping[int, float] | None = _UNCHANGED,
        workers: int | None = None,
        use_multiprocessing: bool | None = None,
        max_queue_size: int | None = None,
        shuffle: bool | None = None,
        validation_steps: int | None = _UNCHANGED,
    ) -> None:
        """Change the options that are given, at any time until the data loaders are built.

        `workers`, `use_multiprocessing` and `max_queue_size` are ignored with a warning, since
        Keras 3 moved them to `PyDataset`.

        Args:
            verbose: Whether to log a line for each report.
            class_weight: The weight of each class in the loss, by its index.
            shuffle: Whether to shuffle the samples of arrays, or the batches of a `PyDataset`.
            validation_steps: The most batches that a validation takes.
        """
        if validation_steps not in (None, _UNCHANGED) and not (
            isinstance(validation_steps, int) and validation_steps > 0
        ):
            raise ValueError(
                f"validation_steps must be a whole number above 0, not {validation_steps!r}."
            )
        if class_weight is not _UNCHANGED and not isinstance(class_weight, Mapping | None):
            raise TypeError("class_weight must be a dict from each class's index to its weight.")
        dropped = {
            "workers": workers,
            "use_multiprocessing": use_multiprocessing,
            "max_queue_size": max_queue_size,
        }
        for name, value in dropped.items():
            if value is not None:
                logger.warning("%s is ignored: in Keras 3 it is an argument of PyDataset.", name)
        changes: dict[str, Any] = {
            "verbose": _UNCHANGED if verbose is None else verbose,
            "shuffle": _UNCHANGED if shuffle is None else shuffle,
            "class_weight": class_weight,
            "validation_steps": validation_steps,
        }
        given = {name: value for name, value in changes.items() if value is not _UNCHANGED}
        self._state.fit_options = dataclasses.replace(self._state.fit_options, **given)


def fit_options(context: TrialContext) -> FitOptions:
    """Return the options as `configure_fit` has left them."""
    return cast(_KerasContextState, state_of(context)).fit_options
