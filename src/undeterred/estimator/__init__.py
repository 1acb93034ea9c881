"""Subclass `EstimatorTrial`, then name the class in a config. It needs TensorFlow 2.15."""

# First, because it explains a TensorFlow that is missing or too new.
from undeterred.estimator import _requirement  # noqa: F401

# isort: split
from undeterred.estimator._hooks import RunHook
from undeterred.estimator._load import load_estimator_from_checkpoint_path
from undeterred.estimator._trial import (
    EstimatorTrial,
    EstimatorTrialContext,
    ServingInputReceiverFn,
)

__all__ = [
    "EstimatorTrial",
    "EstimatorTrialContext",
    "RunHook",
    "ServingInputReceiverFn",
    "load_estimator_from_checkpoint_path",
]
