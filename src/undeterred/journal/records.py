"""What a process can write to its journal.

These are a stored format. Records are encoded as arrays, so a tag is never reused and a new field
goes last, with a default.
"""

import enum
from typing import Any

import msgspec

from undeterred.system.processes import Process, this_machine

TRAINING = "training"
VALIDATION = "validation"
SYSTEM = "system"  # Measurements of the machine, which no rollback hides.
# For a metric or a group. An entry of PostgreSQL's index holds 2,704 bytes, and has both.
LONGEST_NAME_BYTES = 1200


class _Record(msgspec.Struct, array_like=True):
    pass


class Opened(_Record, tag=1):
    """Begins every journal file, and says whose the records after it are."""

    attempt: str
    process: Process


class Closed(_Record, tag=2):
    """Ends a journal file: nothing will be added to it."""


class Scalars(_Record, tag=3):
    """One point for each of several series, at a step of the user's choosing."""

    group: str
    step: int
    time: float
    values: dict[str, float]


class Column(msgspec.Struct, array_like=True, frozen=True):
    """Points of one series, as little-endian int64 steps and float64 times and values."""

    steps: bytes
    times: bytes
    values: bytes


class Report(_Record, tag=4):
    """Metrics at a step: the averages of a training workload, or a validation.

    Each number in `metrics` also becomes a point of its series, unless `columns` holds that
    series' value for every batch. `batch_metrics` keeps the per-batch values that are in no
    column, and has an entry for each batch.
    """

    group: str
    step: int
    time: float
    metrics: dict[str, Any]
    batch_metrics: list[dict[str, Any]] | None = None
    columns: dict[str, Column] = {}

    @property
    def without_points(self) -> set[str]:
        """The metrics with an empty column, whose points `run.log` has written, if any."""
        return {name for name, column in self.columns.items() if not column.steps}


class LogLines(_Record, tag=5):
    time: float
    rank: int | None
    stream: str
    lines: list[str]


class Metadata(_Record, tag=6):
    """Sets keys of the trial's metadata, and with `replace` drops all the others."""

    values: dict[str, Any]
    replace: bool


class Split(msgspec.Struct, frozen=True):
    """The samples that one part of training used.

    `dataset` names the root dataset: ids are comparable between splits that name the same one.
    `selections` holds, for each shard of the data, the index lists that led to `ids`, outermost
    first, so that a later attempt can put them back. `derived` holds digests of what the trial
    may have worked out from them, which putting them back would leave stale.
    """

    ids: list[int | str]
    dataset: str | None = None
    dataset_length: int | None = None
    selections: list[list[list[int]]] = []
    derived: dict[str, str] = {}

    def overlap(self, other: "Split") -> int | None:
        """How many samples both hold; None if their ids refer to different datasets."""
        return len(set(self.ids) & set(other.ids)) if self.dataset == other.dataset else None


# The name of a split with no ids, which is never listed. Its `derived` describes the validation
# data, for the other trials of a search to compare theirs with.
FINGERPRINT_SPLIT = "(fingerprint)"


class Splits(_Record, tag=7):
    """One record for all, so that a crash cannot keep one side of a split without the other.

    A split that the user logs shows in place of an `automatic` one of its name, which is kept.
    With `unless_shared`, the splits of the experiment's first trial that has some of the same
    shape are stored instead. Records are ingested one at a time, so parallel trials agree.
    """

    splits: dict[str, Split]
    automatic: bool
    unless_shared: bool = False


class FileDigest(msgspec.Struct, frozen=True):
    size: int
    sha256: str


class StepCounts(msgspec.Struct, omit_defaults=True):
    """Where a run's default steps stand, so that a later attempt can continue them."""

    # The next default step of each group, and the step of the latest `run.log` in any.
    groups: dict[str, int] = {}
    latest: int = 0
    # The last step of each title and series.
    media: list[tuple[str, str, int]] = []
    # Whether they are those of a checkpoint of our own training loop.
    of_own_loop: bool = False


class CheckpointBegun(_Record, tag=8):
    """Names a folder before anything is written there, so that a crash leaves no orphan."""

    uuid: str
    location: str


class CheckpointSaved(_Record, tag=9):
    """Commits a checkpoint whose files are all on disk.

    `replays_after` is set by our own loop, to the time at which it captured the trial's whole
    state: whatever the trial logged after its `StateCaptured`, it logs again when it resumes.
    """

    uuid: str
    step: int
    time: float
    metadata: dict[str, Any]
    files: dict[str, FileDigest]
    replays_after: float | None = None
    by_script: bool = False


class CheckpointUsed(_Record, tag=10):
    uuid: str


class Progress(_Record, tag=11):
    fraction: float


class Outcome(str, enum.Enum):
    """How an attempt ended."""

    COMPLETED = "completed"
    PREEMPTED = "preempted"
    INVALID_HP = "invalid_hp"
    FAILED = "failed"
    REFUSED = "refused"  # A failure that another attempt would only repeat.
    DISK_FULL = "disk_full"
    KILLED = "killed"
    LOST = "lost"  # Its process or supervisor vanished.


class Ended(_Record, tag=12):
    """A process's own account of why it is about to exit."""

    time: float
    outcome: Outcome
    error: str | None = None
    machine: str = msgspec.field(default_factory=this_machine)


class Status(_Record, tag=13):
    text: str


class Packages(_Record, tag=14):
    """The version of each distribution that the attempt could import."""

    versions: dict[str, str]


class Points(_Record, tag=15, gc=False):
    """`Scalars` in the form that is quickest to write and to ingest.

    `names` is a MessagePack list, and `values` holds a little-endian float64 for each.
    """

    group: str
    step: int
    time: float
    names: bytes
    values: bytes


class MediaKind(str, enum.Enum):
    IMAGE = "image"  # PNG. The others are JSON.
    HISTOGRAM = "histogram"
    TABLE = "table"
    CONFUSION_MATRIX = "confusion_matrix"
    FIGURE = "figure"


class Media(_Record, tag=16):
    """Something to look at, for one step of a title's series."""

    kind: MediaKind
    title: str
    series: str
    step: int
    time: float
    data: bytes


class ArtifactKind(str, enum.Enum):
    """The type that an artifact was logged as, and is loaded as. The values are a stored format."""

    FILE = "file"
    FOLDER = "folder"
    GLOB = "glob"
    DICT = "dict"  # Lists too.
    DATAFRAME = "dataframe"
    ARRAY = "array"
    TENSOR = "tensor"
    IMAGE = "image"
    BYTES = "bytes"
    REFERENCE = "reference"  # A path or URL that the store does not own.


class ArtifactSaved(_Record, tag=17):
    """Commits an artifact, in place of any earlier one of its name.

    `location` is the folder that holds `files`, or for the kind "reference" a path or URL that
    the store does not own. An `automatic` one, which nobody asked for, replaces only a reference.
    """

    name: str
    kind: str
    time: float
    location: str
    files: dict[str, FileDigest]
    metadata: dict[str, Any]
    automatic: bool = False


class Provenance(_Record, tag=18):
    """Sets keys of what is known about how the attempt was started."""

    values: dict[str, Any]


class Hparams(_Record, tag=19):
    """Sets hyperparameters of a tracked script. Sections merge with those already there."""

    values: dict[str, Any]


def overlaid(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: overlaid(earlier.get(key), value) for key, value in later.items()}


class Labels(_Record, tag=20):
    """Adds labels to the trial's experiment."""

    labels: list[str]


class CheckpointUnwanted(_Record, tag=21):
    """Asks a server to delete a checkpoint, after everything that came before."""

    uuid: str


class Exited(_Record, tag=22):
    """Says that all an attempt's processes on one of its `nodes` have exited without failing.

    `outcome` is COMPLETED, or PREEMPTED if they left because they were told to.
    """

    node: int
    nodes: int
    outcome: Outcome


class LoopStarted(_Record, tag=23):
    """Says that our own training loop takes over, whose work a restart does again exactly."""


class StateCaptured(_Record, tag=24):
    """Marks a checkpoint's place among the results, where that is earlier than its commit."""

    uuid: str


class Reopened(_Record, tag=25):
    """Takes back the ending of a run that its script seemed to have left behind."""


Record = (
    Opened
    | Closed
    | Scalars
    | Report
    | LogLines
    | Metadata
    | Splits
    | CheckpointBegun
    | CheckpointSaved
    | CheckpointUsed
    | Progress
    | Ended
    | Status
    | Packages
    | Points
    | Media
    | ArtifactSaved
    | Provenance
    | Hparams
    | Labels
    | CheckpointUnwanted
    | Exited
    | LoopStarted
    | StateCaptured
    | Reopened
)
