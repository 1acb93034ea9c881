"""Allocations that are batch jobs, submitted through submitit and followed with `squeue`."""

import contextlib
import math
import os
import re
import shlex
import time
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from undeterred.errors import InvalidExperimentException, UndeterredError
from undeterred.orchestration.executors.provider import AllocationLost
from undeterred.orchestration.executors.slurm import commands, spool, task
from undeterred.orchestration.executors.slurm.allocation import (
    Shape,
    SlurmAllocation,
    SlurmContext,
    could_not_start,
    sizes_in_partition,
)
from undeterred.system.disk import writing_to

_SHORTEST_GAP = 2
_LONGEST_GAP = 30
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


@dataclass(frozen=True)
class Status:
    state: str
    reason: str = ""
    limit_seconds: float = math.inf


# Slurm forgets a job a few minutes after it ends.
FORGOTTEN = Status("UNKNOWN")


class JobMonitor:
    """Follows all an experiment's jobs with one call of `squeue`, made as seldom as will do."""

    def __init__(self, job_name: str, pool: Executor) -> None:
        self._job_name = job_name
        self._pool = pool
        self._hurried = self._asked = time.monotonic()
        self._is_asking = False
        self._latest: tuple[float, dict[str, Status]] = (-math.inf, {})

    def hurry(self) -> None:
        """Poll often again, as a change is expected. The gaps double from now on."""
        self._hurried = time.monotonic()

    def status(self, job_id: str, submitted: float) -> Status | None:
        """Return a job's latest known status, without waiting for Slurm."""
        gap = min(max(self._asked - self._hurried, _SHORTEST_GAP), _LONGEST_GAP)
        if not self._is_asking and time.monotonic() > self._asked + gap:
            self._is_asking, self._asked = True, time.monotonic()
            self._pool.submit(self._ask)
        as_of, statuses = self._latest
        return statuses.get(job_id, FORGOTTEN) if as_of > submitted else None

    def _ask(self) -> None:
        began = time.monotonic()
        with contextlib.suppress(UndeterredError, OSError):  # Jobs outlast their controller.
            listing = commands.output_of(
                *("squeue", *commands.named(self._job_name), "--all", "--states=all"),
                *("--noheader", "--format=%i|%T|%l|%r"),
            )
            rows = (line.split("|", 3) for line in listing.splitlines() if line.count("|") >= 3)
            statuses = {job: Status(state, why, _seconds(limit)) for job, state, limit, why in rows}
            self._latest = (began, statuses)
        self._is_asking = False


def _seconds(limit: str) -> float:
    if not (match := _DURATION.fullmatch(limit)):
        return math.inf
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


_TRANSIENT_ERROR = re.compile(r"Unable to contact|timed out|temporarily|MaxSubmitJob")
_RETRY_SECONDS = 30
_TAKEN_BACK = {"CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = {"COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", FORGOTTEN.state}


class Jobs:
    def __init__(self, context: SlurmContext) -> None:
        self._context = context
        users_options = commands.sbatch_options(context.config.slurm.sbatch_args)
        self._shape = Shape.of(context.config, sizes_in_partition(context.config))
        # The last mention of an option wins. A flag ends them, in case one lacks its value.
        self._options = [*self._own_options(), *users_options, "--no-requeue"]
        self._monitor = JobMonitor(context.job_name, context.pool)
        self.capacity = context.config.slurm.max_jobs

    def allocate(self) -> SlurmAllocation:
        return _Job(self._context, self._shape, self._options, self._monitor)

    def _own_options(self) -> list[str]:
        config, shape = self._context.config, self._shape
        own = [
            f"--job-name={self._context.job_name}",
            f"--nodes={shape.nodes}",
            "--ntasks-per-node=1",
            f"--signal={task.WARNING_SIGNAL.name[3:]}@{config.slurm.warning_seconds}",
        ]
        if config.resources.resource_pool:
            own.append(f"--partition={config.resources.resource_pool}")
        slots = max(shape.slots_per_node, 1)
        if not shape.on_gpus:
            return [*own, f"--cpus-per-task={slots}"]
        kind = f"{config.slurm.gpu_type}:" if config.slurm.gpu_type else ""
        return [*own, f"--gpus-per-node={kind}{slots}"]


class _Sbatch(submitit.SlurmExecutor):
    """Passes options on the command line, where they are not parsed again or overruled."""

    def __init__(self, folder: Path, options: list[str]) -> None:
        super().__init__(folder)
        self._options = options

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        unset = [f"-u{name}" for name in os.environ.keys() - commands.environment().keys()]
        return ["env", *unset, "sbatch", *self._options, str(submission_file_path)]


class _Job(SlurmAllocation):
    def __init__(
        self, context: SlurmContext, shape: Shape, options: list[str], monitor: JobMonitor
    ) -> None:
        super().__init__(context, shape)
        self._monitor = monitor
        self._id: str | None = None
        self._refusal: str | None = None
        self._status: Status | None = None
        self._has_hurried = False
        self._submission = context.pool.submit(self._submit, options)

    @property
    def waiting_for(self) -> str:
        if self._id is None:
            return "Slurm to take a job" + (f" ({self._refusal})" if self._refusal else "")
        if self._status and self._status.state == "PENDING" and self._status.reason != "None":
            return f"Slurm job {self._id} ({self._status.reason})"
        return f"Slurm job {self._id} to start"

    def _submit(self, options: list[str]) -> float:
        """Submit the job, and return the time at which Slurm answered."""
        context = self._context
        exit_marker = spool.batch_path(spool.reports_folder(self._folder), spool.SCRIPT, 0)
        on_exit = f"trap {shlex.quote(f'touch {shlex.quote(str(exit_marker))}')} EXIT"
        sbatch = _Sbatch(context.log_folder, options)
        sbatch.update_parameters(
            setup=[on_exit, *context.setup_lines],
            srun_args=[*commands.FOR_EVERY_STEP, f"--chdir={context.log_folder}"],
            stderr_to_stdout=True,
            # In place of submitit's own defaults, the site's.
            time=None,
            wckey=None,
        )
        try:
            self._id = sbatch.submit(task.main, self._assignment({})).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            self._refusal = commands.in_one_line(str(error))
        self._monitor.hurry()
        return time.monotonic()

    def _exit_error(self) -> Exception | None:
        if not self._submission.done():
            return None
        with writing_to(self._context.log_folder):
            answered = self._submission.result()
        if self._id is None:
            refusal = f"sbatch refused the job: {self._refusal}."
            if not _TRANSIENT_ERROR.search(refusal):
                return InvalidExperimentException(refusal)
            return AllocationLost(refusal) if time.monotonic() > answered + _RETRY_SECONDS else None
        if self._has_exited() and self._has_started:
            return AllocationLost(f"Slurm job {self._id} has ended.")
        if self._has_exited() and not self._has_hurried:  # Only Slurm can say why.
            self._has_hurried = True
            self._monitor.hurry()
        self._status = self._monitor.status(self._id, answered)
        return self._error_from(self._status) if self._status else None

    def _error_from(self, status: Status) -> Exception | None:
        subject, warning = f"Slurm job {self._id}", self._context.config.slurm.warning_seconds
        if status.limit_seconds <= warning:
            return InvalidExperimentException(
                f"A job's time limit is {status.limit_seconds} seconds, so slurm.warning_seconds "
                f"({warning}) leaves none to train in. Ask for more with --time in "
                "slurm.sbatch_args."
            )
        is_over = status.state in _ENDED or status.state == "COMPLETING"
        if status.state in _TAKEN_BACK or (is_over and self._has_started):
            return AllocationLost(f"{subject} has ended ({status.state}).")
        if status.state in _ENDED:
            logs = sorted(self._context.log_folder.glob(f"{self._id}_*_log.out"))
            return could_not_start(f"{subject} ({status.state})", logs)
        return None

    def _has_exited(self) -> bool:
        return spool.SCRIPT in self._heard

    def _cancel(self) -> None:
        self._submission.result()
        if self._id is not None:
            commands.output_of("scancel", self._id)
