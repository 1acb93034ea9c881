"""The loop that every framework shares: a sequencer issues workloads, a controller answers."""

from undeterred.harness.callback import Callback
from undeterred.harness.context import TrialContext
from undeterred.harness.controller import (
    CallbackTrialController,
    EnvContext,
    Trial,
    TrialController,
)
from undeterred.harness.folders import setup_artifact_dir
from undeterred.harness.plan import Batch, Epoch, Plan, TrainingLoop, TrainUnit, ValidationLoop
from undeterred.harness.schedule import Range, Schedule
from undeterred.harness.trainer import Trainer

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
