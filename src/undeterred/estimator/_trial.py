"""The class that users subclass."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import tensorflow as tf

from undeterred.estimator._controller import EstimatorTrialController
from undeterred.harness import Trial, TrialContext

ServingInputReceiverFn = Callable[[], Any]


_Wrapped = TypeVar("_Wrapped")


class EstimatorTrialContext(TrialContext):
    """An Estimator trains on one slot, so wrapping leaves things as they are."""

    def wrap_optimizer(self, optimizer: _Wrapped) -> _Wrapped:
        return optimizer

    def wrap_dataset(self, dataset: _Wrapped, shard_dataset: bool = True) -> _Wrapped:
        return dataset


class EstimatorTrial(Trial, abc.ABC):
    """An Estimator and its input. The config says how long to train, and when to validate."""

    trial_controller_class = EstimatorTrialController
    trial_context_class = EstimatorTrialContext

    @abc.abstractmethod
    def build_estimator(self) -> tf.estimator.Estimator: ...

    @abc.abstractmethod
    def build_train_spec(self) -> tf.estimator.TrainSpec:
        """Its input starts again whenever it runs out."""

    @abc.abstractmethod
    def build_validation_spec(self) -> tf.estimator.EvalSpec:
        """Give `steps=None` for one whole pass: TensorFlow's default is 100 batches."""

    def build_serving_input_receiver_fns(self) -> Mapping[str, ServingInputReceiverFn]:
        """Every checkpoint gets a SavedModel for each, in a folder of that name."""
        return {}
