"""The class that users subclass, and its context."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from undeterred.estimator._controller import EstimatorTrialController
from undeterred.harness import Trial, TrialContext

ServingInputReceiverFn = Callable[[], Any]


_Wrapped = TypeVar("_Wrapped")


class EstimatorTrialContext(TrialContext):
    """The context of an `EstimatorTrial`, which trains on one slot."""

    def wrap_optimizer(self, optimizer: _Wrapped) -> _Wrapped:
        """Return the `optimizer` as it is."""
        return optimizer

    def wrap_dataset(self, dataset: _Wrapped, shard_dataset: bool = True) -> _Wrapped:
        """Return the `dataset` as it is. With one slot, `shard_dataset` has no effect."""
        return dataset


class EstimatorTrial(Trial, abc.ABC):
    """An Estimator and its input. The config says how long to train, and when to validate."""

    trial_controller_class = EstimatorTrialController
    trial_context_class = EstimatorTrialContext

    @abc.abstractmethod
    def build_estimator(self) -> tf.estimator.Estimator:
        """Return the Estimator to train."""

    @abc.abstractmethod
    def build_train_spec(self) -> tf.estimator.TrainSpec:
        """Return the training input and hooks. The input starts again whenever it runs out."""

    @abc.abstractmethod
    def build_validation_spec(self) -> tf.estimator.EvalSpec:
        """Return the validation input. `steps=None` is one whole pass; the default is 100."""

    def build_serving_input_receiver_fns(self) -> Mapping[str, ServingInputReceiverFn]:
        """Return functions by name. Each gives every checkpoint a SavedModel of that name."""
        return {}
