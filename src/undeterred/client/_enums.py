"""Determined's enums, whole, so that code may name members that never occur here."""

import enum
from typing import Any


class _State(enum.Enum):
    @staticmethod
    def _generate_next_value_(name: str, *_: Any, **__: Any) -> str:
        return f"STATE_{name}"


class _SortBy(enum.Enum):
    @staticmethod
    def _generate_next_value_(name: str, *_: Any, **__: Any) -> str:
        return f"SORT_BY_{name}"


class OrderBy(enum.Enum):
    """The direction of a listing."""

    ASCENDING = "ORDER_BY_ASC"
    ASC = ASCENDING
    DESCENDING = "ORDER_BY_DESC"
    DESC = DESCENDING


class DownloadMode(enum.Enum):
    """Determined's ways to fetch a checkpoint, which all do the same here."""

    DIRECT = "direct"
    MASTER = "master"
    AUTO = "auto"


class ExperimentState(_State):
    """The state of an experiment."""

    ACTIVE = enum.auto()
    QUEUED = enum.auto()
    PULLING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    PAUSED = enum.auto()
    COMPLETED = enum.auto()
    CANCELED = enum.auto()
    ERROR = enum.auto()
    STOPPING_COMPLETED = enum.auto()
    STOPPING_CANCELED = enum.auto()
    STOPPING_KILLED = enum.auto()
    STOPPING_ERROR = enum.auto()
    DELETING = enum.auto()
    DELETED = enum.auto()
    DELETE_FAILED = enum.auto()


class TrialState(_State):
    """The state of a trial."""

    ACTIVE = enum.auto()
    QUEUED = enum.auto()
    PULLING = enum.auto()
    STARTING = enum.auto()
    RUNNING = enum.auto()
    PAUSED = enum.auto()
    COMPLETED = enum.auto()
    CANCELED = enum.auto()
    ERROR = enum.auto()
    STOPPING_COMPLETED = enum.auto()
    STOPPING_CANCELED = enum.auto()
    STOPPING_KILLED = enum.auto()
    STOPPING_ERROR = enum.auto()


class CheckpointState(_State):
    """The state of a checkpoint."""

    ACTIVE = enum.auto()
    COMPLETED = enum.auto()
    ERROR = enum.auto()
    DELETED = enum.auto()
    PARTIALLY_DELETED = enum.auto()


class ExperimentSortBy(_SortBy):
    """What `list_experiments` sorts by."""

    ID = enum.auto()
    NAME = enum.auto()
    DESCRIPTION = enum.auto()
    START_TIME = enum.auto()
    END_TIME = enum.auto()
    STATE = enum.auto()
    NUM_TRIALS = enum.auto()
    PROGRESS = enum.auto()
    USER = enum.auto()
    FORKED_FROM = enum.auto()
    RESOURCE_POOL = enum.auto()
    PROJECT_ID = enum.auto()
    CHECKPOINT_SIZE = enum.auto()
    CHECKPOINT_COUNT = enum.auto()
    SEARCHER_METRIC_VAL = enum.auto()


class TrialSortBy(_SortBy):
    """What `list_trials` sorts by."""

    ID = enum.auto()
    START_TIME = enum.auto()
    END_TIME = enum.auto()
    STATE = enum.auto()
    BEST_VALIDATION_METRIC = enum.auto()
    LATEST_VALIDATION_METRIC = enum.auto()
    BATCHES_PROCESSED = enum.auto()
    DURATION = enum.auto()
    RESTARTS = enum.auto()
    CHECKPOINT_SIZE = enum.auto()
    LOG_RETENTION_DAYS = enum.auto()


class ModelSortBy(_SortBy):
    """What `list_models` sorts by."""

    NAME = enum.auto()
    DESCRIPTION = enum.auto()
    CREATION_TIME = enum.auto()
    LAST_UPDATED_TIME = enum.auto()
    NUM_VERSIONS = enum.auto()
    WORKSPACE = enum.auto()


class CheckpointSortBy(_SortBy):
    """What `list_checkpoints` sorts by, other than a metric's name."""

    UUID = enum.auto()
    TRIAL_ID = enum.auto()
    BATCH_NUMBER = enum.auto()
    END_TIME = enum.auto()
    STATE = enum.auto()
    SEARCHER_METRIC = enum.auto()
