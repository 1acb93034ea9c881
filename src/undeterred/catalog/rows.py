"""The rows that the catalog's queries return. Importing them does not import SQLAlchemy."""

import enum
from typing import Any

import msgspec

from undeterred.errors import UndeterredError
from undeterred.journal.records import FileDigest, Outcome
from undeterred.system.processes import Process

# How the status of a trial begins while its supervisor waits for a cluster.
WAITING_FOR = "waiting for "


class State(str, enum.Enum):
    """The state of an experiment or a trial."""

    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    PAUSED = "PAUSED"
    COMPLETED = "COMPLETED"
    CANCELED = "CANCELED"
    ERROR = "ERROR"

    @property
    def is_final(self) -> bool:
        return self in (State.COMPLETED, State.CANCELED, State.ERROR)


class Request(str, enum.Enum):
    """What a running experiment has been asked to do, from the mildest to the most drastic."""

    PAUSE = "pause"
    CANCEL = "cancel"
    KILL = "kill"


class CheckpointState(str, enum.Enum):
    ACTIVE = "ACTIVE"  # Begun but not committed, and so never listed.
    COMPLETED = "COMPLETED"
    PARTIALLY_DELETED = "PARTIALLY_DELETED"
    DELETED = "DELETED"
    ERROR = "ERROR"  # Found damaged, and so no longer listed. Its files are left to the user.


class WorkspaceRow(msgspec.Struct, frozen=True):
    id: int
    name: str


class ProjectRow(msgspec.Struct, frozen=True):
    id: int
    workspace_id: int
    workspace: str
    name: str
    key: str | None
    description: str
    notes: list[dict[str, str]]
    archived: bool
    username: str
    experiment_count: int
    active_count: int


class ExperimentRow(msgspec.Struct, frozen=True):
    id: int
    uuid: str
    name: str
    description: str
    notes: str
    labels: list[str]
    project_id: int
    project: str
    workspace_id: int
    workspace: str
    username: str
    state: State
    managed: bool
    config: dict[str, Any]
    written_config: dict[str, Any]
    snapshot: str | None
    origin: str
    storage: str
    metric: str | None
    smaller_is_better: bool
    slots: int | None
    test_mode: bool
    planned_trials: int
    source_checkpoint: str | None
    supervisor: Process | None
    request: Request | None
    revision: int
    error: str | None
    provenance: dict[str, Any] | None
    archived: bool
    created: float
    ended: float | None
    trial_count: int
    progress: float
    best_validation: float | None
    # Of its trial, if it has exactly one.
    steps_completed: int | None
    executor: str | None = None
    # None if it or its code was stored by a release that kept secrets in the clear.
    masked: bool | None = True


class TrialRow(msgspec.Struct, frozen=True):
    id: int
    uuid: str
    experiment_id: int
    number: int
    state: State
    hparams: dict[str, Any]
    seed: int
    threads: int | None
    restarts: int
    progress: float
    stop_step: int | None
    kill_requested: bool
    continued_from: str | None
    status: str | None
    metadata: dict[str, Any]
    created: float
    ended: float | None
    steps_completed: int
    best_validation: float | None
    latest_training: dict[str, Any] | None
    latest_validation: dict[str, Any] | None
    experiment_request: Request | None
    # The rest are its experiment's.
    name: str
    project: str
    workspace: str
    labels: list[str]
    task_type: str | None
    user: str


class SeriesRow(msgspec.Struct, frozen=True):
    """A series summed up. `min`, `max` and `sum` are of its finite values."""

    id: int
    group: str
    name: str
    points: int
    finite_points: int
    max_step: int
    min: float | None
    max: float | None
    sum: float | None
    # None for NaN.
    last: float | None


class AttemptRow(msgspec.Struct, frozen=True):
    id: int
    uuid: str
    trial_id: int
    number: int
    processes: list[Process]
    checkpoint_uuid: str | None
    resumed_step: int | None
    packages: dict[str, str] | None
    provenance: dict[str, Any] | None
    outcome: Outcome | None
    outcome_time: float | None
    error: str | None
    started: float
    ended: float | None


class ReportRow(msgspec.Struct, frozen=True):
    trial_id: int
    attempt: int
    group: str
    step: int
    time: float
    metrics: dict[str, Any]
    batch_metrics: list[dict[str, Any]] | None


class LogRow(msgspec.Struct, frozen=True):
    id: int
    trial_id: int
    attempt: int
    time: float
    rank: int | None
    stream: str
    text: str


class CheckpointRow(msgspec.Struct, frozen=True):
    uuid: str
    experiment_id: int
    trial_id: int
    attempt: int
    state: CheckpointState
    location: str
    step: int
    time: float
    replays_after: float | None
    metadata: dict[str, Any]
    files: dict[str, FileDigest]
    # The metrics of the validation at the same step, if there was one.
    validation: dict[str, Any] | None


class ModelRow(msgspec.Struct, frozen=True):
    id: int
    name: str
    description: str
    metadata: dict[str, Any]
    labels: list[str]
    archived: bool
    username: str
    workspace_id: int
    workspace: str
    last_version: int
    version_count: int
    created: float
    updated: float


class ModelVersionRow(msgspec.Struct, frozen=True):
    model_id: int
    model_name: str
    number: int
    checkpoint_uuid: str
    name: str
    comment: str
    notes: str
    created: float


def require_name(kind: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise UndeterredError(f"The {kind} must be text, and not blank.")
