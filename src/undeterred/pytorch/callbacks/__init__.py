"""Stock callbacks for a `PyTorchTrial`. `undeterred.callbacks` has those for any framework."""

from undeterred.pytorch.callbacks._averaging import WeightAveraging
from undeterred.pytorch.callbacks._counts import ParameterCounts
from undeterred.pytorch.callbacks._learning_rates import LearningRates
from undeterred.pytorch.callbacks._norms import Norms
from undeterred.pytorch.callbacks._profiler import Profiler

__all__ = ["LearningRates", "Norms", "ParameterCounts", "Profiler", "WeightAveraging"]
