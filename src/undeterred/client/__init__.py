"""Read experiments, trials and checkpoints back from the store."""

from undeterred.client._checkpoint import Checkpoint, CheckpointTrainingMetadata
from undeterred.client._determined import Determined, User, login
from undeterred.client._enums import (
    CheckpointSortBy,
    CheckpointState,
    DownloadMode,
    ExperimentSortBy,
    ExperimentState,
    OrderBy,
    TrialSortBy,
    TrialState,
)
from undeterred.client._experiment import Experiment
from undeterred.client._metrics import TrialMetrics
from undeterred.client._trial import Trial
from undeterred.store.series import Series

_client = Determined()
get_checkpoint = _client.get_checkpoint
get_experiment = _client.get_experiment
get_trial = _client.get_trial
iter_trials_metrics = _client.iter_trials_metrics
list_experiments = _client.list_experiments
logout = _client.logout
stream_trials_metrics = _client.stream_trials_metrics
stream_trials_training_metrics = _client.stream_trials_training_metrics
stream_trials_validation_metrics = _client.stream_trials_validation_metrics
whoami = _client.whoami

# Determined's older names.
ExperimentReference = Experiment
TrialReference = Trial
CheckpointOrderBy = ExperimentOrderBy = TrialOrderBy = OrderBy
TrainingMetrics = ValidationMetrics = TrialMetrics

__all__ = [
    "Checkpoint",
    "CheckpointOrderBy",
    "CheckpointSortBy",
    "CheckpointState",
    "CheckpointTrainingMetadata",
    "Determined",
    "DownloadMode",
    "Experiment",
    "ExperimentOrderBy",
    "ExperimentReference",
    "ExperimentSortBy",
    "ExperimentState",
    "OrderBy",
    "Series",
    "TrainingMetrics",
    "Trial",
    "TrialMetrics",
    "TrialOrderBy",
    "TrialReference",
    "TrialSortBy",
    "TrialState",
    "User",
    "ValidationMetrics",
    "get_checkpoint",
    "get_experiment",
    "get_trial",
    "iter_trials_metrics",
    "list_experiments",
    "login",
    "logout",
    "stream_trials_metrics",
    "stream_trials_training_metrics",
    "stream_trials_validation_metrics",
    "whoami",
]
