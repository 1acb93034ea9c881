"""The class that users subclass."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from undeterred.estimator._context import EstimatorTrialContext
from undeterred.estimator._controller import EstimatorTrialController
from undeterred.harness import Trial

ServingInputReceiverFn = Callable[[], Any]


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
