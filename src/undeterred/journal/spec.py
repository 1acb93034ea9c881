"""What a process is told of the attempt that it carries out. Saved specs are a stored format."""

import copy
import os
import threading
from pathlib import Path
from typing import Any

import msgspec

from undeterred.errors import InvalidExperimentException
from undeterred.journal.jobs import PriorRun
from undeterred.system import packing, secrets
from undeterred.system.disk import writing_to
from undeterred.system.home import IN_THE_STORE, Home
from undeterred.system.masking import remember

SPEC_VARIABLE = "UNDETERRED_ATTEMPT"
# Set once the script has asked which checkpoint to resume from, and so goes by the answer.
asked_for_checkpoint = threading.Event()


class Placement(msgspec.Struct, frozen=True):
    """The nodes that an attempt spans, the chief's first, and which of them this one is."""

    node: int
    addresses: list[str]
    slot_counts: list[int]
    # Free on the chief's node: one for `torch.distributed`, and one for the Core API.
    ports: tuple[int, int]
    secret: str


class AttemptSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that a process needs to know to carry out an attempt."""

    home: str
    experiment_id: int
    trial_id: int
    uuid: str
    number: int
    managed: bool
    seed: int
    hparams: dict[str, Any]
    config: dict[str, Any]
    snapshot: str | None
    written_config: dict[str, Any] = {}
    # It names a managed experiment's secrets, for which the three above have masks when saved.
    experiment_uuid: str = ""
    # Where new checkpoints go: a location, as `storage.locations` describes it.
    storage: str = IN_THE_STORE
    latest_checkpoint: str | None = None
    steps_completed: int = 0
    slots: list[int] = []
    gpu_uuids: list[str] = []
    threads: int | None = None
    supervisor_socket: str | None = None
    # Whether the searcher may stop the trial after a validation.
    is_judged: bool = False
    # Values of the searcher's time_metric at which a trial class validates in any case.
    milestones: list[int] = []
    # Whether the user has continued the trial from this checkpoint, even if it asked to stop.
    is_continued: bool = False
    # Whether `latest_checkpoint` is the experiment's source, and not the trial's own.
    is_warm_start: bool = False
    test_mode: bool = False
    # Whether the trial runs another again, whose splits it was given before it began.
    is_reproduction: bool = False
    # The group and step of a report after which it is to save and end, as that other one did.
    stop_after: tuple[str, int] | None = None
    # The experiment's `Seeds.split` and `Seeds.build`.
    split_seed: int | None = None
    build_seed: int | None = None
    # A folder for new artifacts, in place of the trial's own.
    artifact_storage: str | None = None
    # The URL of the server that holds the store. `home` is then the spool for that server, and
    # the ids are 0 if it had not answered when the attempt began.
    server: str | None = None
    # What a managed attempt shows that server. It is good for this attempt alone.
    token: str | None = None
    # Set on a cluster's node, where `slots` and `gpu_uuids` are that node's. Without a `server`,
    # `home` is then on a shared disk, and its catalog must not be opened.
    placement: Placement | None = None
    # For a script with `resume=True`: the run that it continues, or the one that it passed over.
    prior_run: PriorRun | None = msgspec.field(default=None, name="namesake")

    @property
    def trial_folder(self) -> Path:
        home = Home(Path(self.home))
        return (
            home.attempt_spool(self.uuid) / "folder" if self.server else home.trial(self.trial_id)
        )

    @property
    def folder(self) -> Path:
        home = Home(Path(self.home))
        if self.server:
            return home.attempt_spool(self.uuid) / "attempt"
        return home.attempt(self.trial_id, self.number)

    @property
    def total_slots(self) -> int:
        return sum(self.placement.slot_counts) if self.placement else len(self.slots)

    @property
    def first_rank(self) -> int:
        """The lowest rank on this node."""
        return sum(self.placement.slot_counts[: self.placement.node]) if self.placement else 0

    @property
    def preemption_flag(self) -> Path:
        return self.folder / "preempt"

    @property
    def prepared_flag(self) -> Path:
        """The file that appears once the environment is built and the startup hook has run."""
        return self.folder / "prepared"

    @property
    def config_as_written(self) -> dict[str, Any]:
        """The config in the form that the user gave it, with the defaults filled in."""
        return dict(copy.deepcopy(_overlaid(self.config, self.written_config)))

    def revealed(self, own: secrets.Secrets) -> "AttemptSpec":
        """Return a copy with the experiment's secrets in its settings, which must not be saved."""
        if not own.settings:
            return self
        return msgspec.structs.replace(
            self,
            hparams=own.revealed(self.hparams, "hyperparameters"),
            config=own.revealed(self.config),
            written_config=own.revealed(self.written_config),
        )

    def save(self) -> Path:
        path = Home(Path(self.home)).attempt_spec(self.trial_id, self.number)
        if self.placement:
            path = self.folder / f"node-{self.placement.node}.msgpack"
        with writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600 if self.placement else 0o666)  # There it holds secrets.
            path.write_bytes(packing.encode(self))
        return path

    @classmethod
    def load(cls, path: str) -> "AttemptSpec":
        return packing.decode(Path(path).read_bytes(), cls)


def managed_spec() -> AttemptSpec | None:
    """The attempt that a supervisor started this process for, with its secrets put back."""
    if not (path := os.environ.get(SPEC_VARIABLE)):
        return None
    spec, own = AttemptSpec.load(path), secrets.of_this_process()
    if spec.experiment_uuid and own.missing(spec.hparams, "hyperparameters"):
        raise InvalidExperimentException(
            f"This process needs the trial's variable {secrets.VARIABLE}. Pass it on."
        )
    remember(own.texts)
    return spec.revealed(own)


def _overlaid(resolved: Any, written: Any) -> Any:
    if not (isinstance(resolved, dict) and isinstance(written, dict)):
        return resolved if written is None else written
    return {**resolved, **{k: _overlaid(resolved.get(k), v) for k, v in written.items()}}
