"""The class that a Keras trial extends."""

import abc
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras

from undeterred.harness import Trial
from undeterred.keras._context import TFKerasTrialContext
from undeterred.keras._controller import TFKerasTrialController

# For annotations. Naming the kinds of data would mean importing every backend.
InputData: TypeAlias = Any


class TFKerasTrial(Trial, abc.ABC):
    """A Keras model and its data. The config says how long to train, and when to validate.

    Data is `(x, y)` or `(x, y, sample_weight)` in arrays, which are batched for you, or batches
    from a `keras.utils.PyDataset`, a PyTorch `DataLoader` or a `tf.data.Dataset`.
    """

    trial_controller_class = TFKerasTrialController
    trial_context_class = TFKerasTrialContext
    context: TFKerasTrialContext

    @abc.abstractmethod
    def build_model(self) -> keras.Model:
        """Return the model, compiled."""

    @abc.abstractmethod
    def build_training_data_loader(self) -> InputData:
        """Return the training data."""

    @abc.abstractmethod
    def build_validation_data_loader(self) -> InputData:
        """Return the validation data."""

    def keras_callbacks(self) -> Sequence[keras.callbacks.Callback]:
        """Return Keras callbacks, Keras's own or those of `undeterred.keras.callbacks`."""
        return []
