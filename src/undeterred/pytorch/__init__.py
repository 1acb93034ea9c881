"""Subclass `PyTorchTrial`, then name the class in a config or give it to a `Trainer`."""

# ruff: noqa: E402

from undeterred.system.extras import require

require("torch", "undeterred.pytorch")

from undeterred.harness import Batch, Epoch, TrainUnit
from undeterred.pytorch import samplers
from undeterred.pytorch._batches import TorchData, data_length, to_device
from undeterred.pytorch._callback import PyTorchCallback
from undeterred.pytorch._context import PyTorchExperimentalContext, PyTorchTrialContext
from undeterred.pytorch._data import DataLoader, adapt_batch_sampler
from undeterred.pytorch._legacy import ClipGradsL2Norm, ClipGradsL2Value, reset_parameters
from undeterred.pytorch._load import CheckpointLoadContext, load_trial_from_checkpoint_path
from undeterred.pytorch._metrics import binary_error_rate, error_rate
from undeterred.pytorch._reducers import MetricReducer, Reducer
from undeterred.pytorch._schedulers import LRScheduler
from undeterred.pytorch._trainer import Trainer, init
from undeterred.pytorch._trial import PyTorchTrial

__all__ = [
    "Batch",
    "CheckpointLoadContext",
    "ClipGradsL2Norm",
    "ClipGradsL2Value",
    "DataLoader",
    "Epoch",
    "LRScheduler",
    "MetricReducer",
    "PyTorchCallback",
    "PyTorchExperimentalContext",
    "PyTorchTrial",
    "PyTorchTrialContext",
    "Reducer",
    "TorchData",
    "TrainUnit",
    "Trainer",
    "adapt_batch_sampler",
    "binary_error_rate",
    "data_length",
    "error_rate",
    "init",
    "load_trial_from_checkpoint_path",
    "reset_parameters",
    "samplers",
    "to_device",
]
