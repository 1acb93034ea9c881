"""What a job and a step have in common: a shape, and agents that are reached through a spool."""

import abc
import logging
import math
import os
import re
import shlex
import shutil
import time
import uuid
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from undeterred.config import ExperimentConfig
from undeterred.errors import InvalidExperimentException, UndeterredError
from undeterred.orchestration.executors.slurm import commands, spool
from undeterred.orchestration.executors.slurm.task import Assignment
from undeterred.system.disk import writing_to

logger = logging.getLogger(__name__)

_GPUS = re.compile(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)")
# How long released agents have to clear up after themselves, before Slurm ends them.
_CLEANUP_SECONDS = 3
_LAST_LINES = 10


@dataclass(frozen=True)
class Size:
    """The cores and GPUs of one node."""

    cores: int
    gpus: int


@dataclass(frozen=True)
class Shape:
    """A trial's slots, spread evenly over nodes."""

    nodes: int
    slots_per_node: int
    on_gpus: bool

    @classmethod
    def of(cls, config: ExperimentConfig, sizes: list[Size]) -> "Shape":
        """Spread the slots over as few nodes of these sizes as possible, or as the config says."""
        slurm, asked = config.slurm, config.resources.slots_per_trial
        if not asked:
            return cls(1, 0, on_gpus=False)
        slots = math.ceil(asked)
        if slots != asked:
            logger.warning("resources.slots_per_trial is %s, but Slurm gives whole slots.", asked)
        if slurm.slot_type == "cpu" and slurm.gpu_type:
            logger.warning("slurm.gpu_type is ignored, as slurm.slot_type is cpu.")
        has_gpus = bool(slurm.gpu_type) or any(size.gpus for size in sizes)
        on_gpus = slurm.slot_type == "cuda" if slurm.slot_type else has_gpus

        if slurm.slots_per_node:
            each = min(slurm.slots_per_node, slots)
            if slots % each:
                raise InvalidExperimentException(
                    f"resources.slots_per_trial ({slots}) must be a multiple of "
                    f"slurm.slots_per_node ({each})."
                )
            if config.resources.is_single_node and each < slots:
                raise InvalidExperimentException(
                    f"resources.is_single_node is set, but {slots} slots do not fit in "
                    f"slurm.slots_per_node ({each})."
                )
        elif config.resources.is_single_node:
            each = slots
        else:
            most = max((size.gpus if on_gpus else size.cores for size in sizes), default=0)
            each = max(count for count in range(1, (most or slots) + 1) if not slots % count)
        return cls(slots // each, each, on_gpus)


def sizes_in_partition(config: ExperimentConfig) -> list[Size]:
    """Return the sizes of the partition's nodes, or of all nodes if it is not listed.

    A site may route jobs by itself.
    """
    listing = commands.output_of("sinfo", "--all", "--exact", "--noheader", "--format=%P|%c|%G")
    rows = [line.split("|") for line in listing.splitlines() if line.count("|") == 2]
    named = config.resources.resource_pool or os.environ.get("SBATCH_PARTITION")
    chosen = [
        row
        for row in rows
        if (row[0].rstrip("*") in named.split(",") if named else row[0].endswith("*"))
    ]
    return [
        Size(int(cores.rstrip("+")), _count_gpus(resources, config.slurm.gpu_type))
        for _, cores, resources in chosen or rows
    ]


def _count_gpus(resources: str, wanted: str | None) -> int:
    return sum(int(count) for kind, count in _GPUS.findall(resources) if wanted in (None, kind))


@dataclass(frozen=True)
class SlurmContext:
    """The config, folders and threads that all of one supervisor's allocations share."""

    config: ExperimentConfig
    job_name: str
    # For scripts and logs, which are kept.
    log_folder: Path
    # For messages, which is not.
    spool_root: Path
    # Slurm's commands can take seconds, and the supervisor must not wait for them.
    pool: Executor

    @property
    def heartbeat(self) -> Path:
        return self.spool_root / "heartbeat"

    @property
    def setup_file(self) -> Path:
        """The file of `slurm.setup`, which may hold a secret. A job's own script is kept."""
        return self.spool_root / "setup.sh"

    @property
    def setup_lines(self) -> list[str]:
        return [f". {shlex.quote(str(self.setup_file))} || exit"] if self.config.slurm.setup else []


class SlurmAllocation(abc.ABC):
    def __init__(self, context: SlurmContext, shape: Shape) -> None:
        self.nodes = shape.nodes
        self._context = context
        self._shape = shape
        self._folder = folder = context.spool_root / uuid.uuid4().hex
        self._command_folders = [spool.commands_folder(folder, node) for node in range(shape.nodes)]
        with writing_to(folder):
            for path in (spool.reports_folder(folder), *self._command_folders):
                path.mkdir(parents=True)
        self._commands = [spool.SpoolWriter(path, "supervisor") for path in self._command_folders]
        self._reports = spool.SpoolReader(spool.reports_folder(folder))
        self._heard: set[str] = set()
        self._failure: str | None = None

    @property
    @abc.abstractmethod
    def waiting_for(self) -> str: ...

    def send(self, node: int, message: bytes) -> None:
        self._commands[node].send(spool.MessageBatch([message]))
        self._reports.hurry()

    def receive(self) -> list[tuple[int, bytes]]:
        if self._reports.pause:
            return []
        if self._failure:
            raise UndeterredError(f"Trials cannot run on a Slurm node. {self._failure}")
        error = self._exit_error()  # Asked first, since last messages may come in between.
        if (received := self._collect()) or self._failure or error is None:
            return received
        raise error

    def release(self) -> None:
        self._context.pool.submit(self._shut_down)

    @property
    def _has_started(self) -> bool:
        return len(self._heard - {spool.SCRIPT}) == self.nodes

    @abc.abstractmethod
    def _exit_error(self) -> Exception | None:
        """Return the error to raise, if Slurm no longer runs the allocation."""

    @abc.abstractmethod
    def _has_exited(self) -> bool: ...

    @abc.abstractmethod
    def _cancel(self) -> None: ...

    def _assignment(self, portions: dict[str, tuple[int, int]]) -> str:
        shape, places = self._shape, (str(self._folder), str(self._context.heartbeat))
        assignment = Assignment(*places, shape.slots_per_node, shape.on_gpus, portions)
        return msgspec.json.encode(assignment).decode()

    def _collect(self) -> list[tuple[int, bytes]]:
        received = []
        with writing_to(self._folder):
            batches = self._reports.collect()
        for sender, batch in batches:
            self._heard.add(sender)
            self._failure = self._failure or batch.failure
            received += [(int(sender), message) for message in batch.messages]
        return received

    def _shut_down(self) -> None:
        for path in self._command_folders:  # That is an agent's sign to go.
            shutil.rmtree(path, ignore_errors=True)
        deadline = time.monotonic() + _CLEANUP_SECONDS * self._has_started
        self._reports.hurry()
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(self._reports.pause)
            self._collect()
        if not self._has_exited():
            self._cancel()
        shutil.rmtree(self._folder, ignore_errors=True)


def could_not_start(subject: str, logs: list[Path]) -> UndeterredError:
    if not logs:
        return UndeterredError(
            f"{subject} ended before it could run a trial, and left no log. "
            "Is UNDETERRED_HOME on a disk that the nodes share?"
        )
    lines = [line for log in logs for line in _last_lines(log)]
    return UndeterredError(
        "\n".join([f"{subject} ended before it could run a trial. From {logs[0]}:", *lines])
    )


def _last_lines(log: Path) -> list[str]:
    lines = log.read_text(errors="replace").splitlines()
    return [line for line in lines if not line.startswith("submitit INFO")][-_LAST_LINES:]
