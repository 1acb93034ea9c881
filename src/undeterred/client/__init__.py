"""Start and manage experiments, and read their results back from the store."""

from undeterred.archive.importing import ImportedExperiment
from undeterred.catalog.results.environments import Attempt
from undeterred.catalog.results.resumes import Resume
from undeterred.catalog.series import Series
from undeterred.client._artifact import Artifact
from undeterred.client._checkpoint import Checkpoint, CheckpointTrainingMetadata
from undeterred.client._determined import Determined, User, login
from undeterred.client._enums import (
    CheckpointSortBy,
    CheckpointState,
    DownloadMode,
    ExperimentSortBy,
    ExperimentState,
    ModelSortBy,
    OrderBy,
    TrialSortBy,
    TrialState,
)
from undeterred.client._experiment import Experiment, Trial, TrialList
from undeterred.client._metrics import TrialMetrics
from undeterred.client._model import Model, ModelVersion
from undeterred.client._outputs import MediaItem
from undeterred.client._tensorboard import ImportedRun, import_tensorboard
from undeterred.client._transfer import ImportResult, export_experiments, import_experiments
from undeterred.client._workspace import Project, Workspace
from undeterred.system.tables import Table

_client = Determined()
create_experiment = _client.create_experiment
create_model = _client.create_model
create_workspace = _client.create_workspace
delete_workspace = _client.delete_workspace
find_trials = _client.find_trials
get_checkpoint = _client.get_checkpoint
get_experiment = _client.get_experiment
get_model = _client.get_model
get_model_by_id = _client.get_model_by_id
get_model_labels = _client.get_model_labels
get_models = _client.get_models
get_trial = _client.get_trial
get_workspace = _client.get_workspace
import_checkpoints = _client.import_checkpoints
iter_trials_metrics = _client.iter_trials_metrics
list_experiments = _client.list_experiments
list_models = _client.list_models
list_workspaces = _client.list_workspaces
logout = _client.logout
stream_trials_metrics = _client.stream_trials_metrics
stream_trials_training_metrics = _client.stream_trials_training_metrics
stream_trials_validation_metrics = _client.stream_trials_validation_metrics
whoami = _client.whoami

# Determined's older names.
ExperimentReference = Experiment
TrialReference = Trial
CheckpointOrderBy = ExperimentOrderBy = ModelOrderBy = TrialOrderBy = OrderBy
TrainingMetrics = ValidationMetrics = TrialMetrics

__all__ = [
    "Artifact",
    "Attempt",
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
    "ImportResult",
    "ImportedExperiment",
    "ImportedRun",
    "MediaItem",
    "Model",
    "ModelOrderBy",
    "ModelSortBy",
    "ModelVersion",
    "OrderBy",
    "Project",
    "Resume",
    "Series",
    "Table",
    "TrainingMetrics",
    "Trial",
    "TrialList",
    "TrialMetrics",
    "TrialOrderBy",
    "TrialReference",
    "TrialSortBy",
    "TrialState",
    "User",
    "ValidationMetrics",
    "Workspace",
    "create_experiment",
    "create_model",
    "create_workspace",
    "delete_workspace",
    "export_experiments",
    "find_trials",
    "get_checkpoint",
    "get_experiment",
    "get_model",
    "get_model_by_id",
    "get_model_labels",
    "get_models",
    "get_trial",
    "get_workspace",
    "import_checkpoints",
    "import_experiments",
    "import_tensorboard",
    "iter_trials_metrics",
    "list_experiments",
    "list_models",
    "list_workspaces",
    "login",
    "logout",
    "stream_trials_metrics",
    "stream_trials_training_metrics",
    "stream_trials_validation_metrics",
    "whoami",
]
