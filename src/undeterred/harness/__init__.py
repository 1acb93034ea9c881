"""The loop that every framework shares: a sequencer issues workloads, a controller answers."""

from undeterred.harness._callback import Callback
from undeterred.harness._context import TrialContext
from undeterred.harness._controller import (
    CallbackTrialController,
    EnvContext,
    Trial,
    TrialController,
)
from undeterred.harness._folders import setup_artifact_dir
from undeterred.harness._loops import TrainingLoop, ValidationLoop
from undeterred.harness._plan import Batch, Epoch, Plan, TrainUnit
from undeterred.harness._schedule import Range, Schedule
from undeterred.harness._trainer import Trainer

__all__ = [
    "Batch",
    "Callback",
    "CallbackTrialController",
    "EnvContext",
    "Epoch",
    "Plan",
    "Range",
    "Schedule",
    "TrainUnit",
    "Trainer",
    "TrainingLoop",
    "Trial",
    "TrialContext",
    "TrialController",
    "ValidationLoop",
    "setup_artifact_dir",
]
