"""The class that users subclass."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from undeterred.harness import Callback, Trial
from undeterred.pytorch._batches import data_length
from undeterred.pytorch._callback import PyTorchCallback
from undeterred.pytorch._context import PyTorchTrialContext
from undeterred.pytorch._controller import PyTorchTrialController
from undeterred.pytorch._reducers import Reducer
from undeterred.pytorch._validation import optional

_AnyCallback = PyTorchCallback | Callback


class PyTorchTrial(Trial, abc.ABC):
    """A model, its data, and one step of training and of validation.

    `__init__(context)` must wrap at least one model and one optimizer. Define exactly one of
    `evaluate_batch` and `evaluate_full_dataset`. Methods are called by keyword.
    """

    trial_controller_class = PyTorchTrialController
    trial_context_class = PyTorchTrialContext

    @abc.abstractmethod
    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        """Train on a `batch`, and return a dict of metrics or the loss.

        Call `context.backward` and `context.step_optimizer`. `epoch_idx` counts from 0, and so does
        `batch_idx`, through all epochs.
        """

    @abc.abstractmethod
    def build_training_data_loader(self) -> Any:
        """Return the training data. Repeating, sharding and resuming it are done for you."""

    @abc.abstractmethod
    def build_validation_data_loader(self) -> Any:
        """Return the validation data. Like the training data, it is built once on every rank."""

    @optional
    def evaluate_batch(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        """Return the metrics of a `batch`. `batch_idx` may be left out of the signature."""
        raise NotImplementedError

    @optional
    def evaluate_full_dataset(self, data_loader: Any) -> Mapping[str, Any]:
        """Return the metrics of a whole `data_loader`. Runs on the chief, and moves no data."""
        raise NotImplementedError

    def evaluation_reducer(self) -> Reducer | Mapping[str, Reducer]:
        """Return how batches' metrics are combined: one `Reducer`, or one for each metric."""
        return Reducer.AVG

    def build_callbacks(self) -> Mapping[str, _AnyCallback] | Sequence[_AnyCallback]:
        return {}

    @optional
    def get_batch_length(self, batch: Any) -> int:
        """Return the weight of a validation `batch`. By default its sampler's count is used."""
        return data_length(batch)
