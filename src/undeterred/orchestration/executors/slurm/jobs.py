"""Allocations that are batch jobs, submitted through submitit."""

import os
import re
import shlex
import time
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from undeterred.errors import InvalidExperimentException
from undeterred.orchestration.executors.provider import AllocationLost
from undeterred.orchestration.executors.slurm import commands, mail, options, task
from undeterred.orchestration.executors.slurm.allocation import (
    MailedAllocation,
    Office,
    could_not_start,
)
from undeterred.orchestration.executors.slurm.shape import Shape, sizes_in_partition
from undeterred.orchestration.executors.slurm.squeue import FORGOTTEN, Queue, Status
from undeterred.system.disk import writing_to

_PASSING_TROUBLE = re.compile(r"Unable to contact|timed out|temporarily|MaxSubmitJob")
_RETRY_SECONDS = 30
_TAKEN_BACK = {"CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = {"COMPLETED", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE", FORGOTTEN.state}


class Jobs:
    def __init__(self, office: Office) -> None:
        self._office = office
        users_options = options.for_sbatch(office.config.slurm.sbatch_args)
        self._shape = Shape.of(office.config, sizes_in_partition(office.config))
        # The last mention of an option wins. A flag ends them, in case one lacks its value.
        self._options = [*self._own_options(), *users_options, "--no-requeue"]
        self._queue = Queue(office.job_name, office.errands)
        self.capacity = office.config.slurm.max_jobs

    def allocate(self) -> MailedAllocation:
        return _Job(self._office, self._shape, self._options, self._queue)

    def _own_options(self) -> list[str]:
        config, shape = self._office.config, self._shape
        own = [
            f"--job-name={self._office.job_name}",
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
    """On the command line, unlike in a script, options are not parsed again or overruled."""

    def __init__(self, folder: Path, sbatch_options: list[str]) -> None:
        super().__init__(folder)
        self._options = sbatch_options

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        unset = [f"-u{name}" for name in os.environ.keys() - commands.environment().keys()]
        return ["env", *unset, "sbatch", *self._options, str(submission_file_path)]


class _Job(MailedAllocation):
    def __init__(
        self, office: Office, shape: Shape, sbatch_options: list[str], queue: Queue
    ) -> None:
        super().__init__(office, shape)
        self._queue = queue
        self._id: str | None = None
        self._refusal: str | None = None
        self._status: Status | None = None
        self._has_hurried = False
        self._submission = office.errands.submit(self._submit, sbatch_options)

    @property
    def waiting_for(self) -> str:
        if self._id is None:
            return "Slurm to take a job" + (f" ({self._refusal})" if self._refusal else "")
        if self._status and self._status.state == "PENDING" and self._status.reason != "None":
            return f"Slurm job {self._id} ({self._status.reason})"
        return f"Slurm job {self._id} to start"

    def _submit(self, sbatch_options: list[str]) -> float:
        """Return when Slurm answered."""
        office = self._office
        farewell = mail.letter_path(mail.reports_folder(self._folder), mail.SCRIPT, 0)
        on_exit = f"trap {shlex.quote(f'touch {shlex.quote(str(farewell))}')} EXIT"
        sbatch = _Sbatch(office.records, sbatch_options)
        sbatch.update_parameters(
            setup=[on_exit, *office.setup_lines],
            srun_args=[*commands.FOR_EVERY_STEP, f"--chdir={office.records}"],
            stderr_to_stdout=True,
            # In place of submitit's own defaults, the site's.
            time=None,
            wckey=None,
        )
        try:
            self._id = sbatch.submit(task.main, self._assignment({})).job_id
        except (FailedJobError, FailedSubmissionError) as error:
            self._refusal = commands.in_one_line(str(error))
        self._queue.hurry()
        return time.monotonic()

    def _ending(self) -> Exception | None:
        if not self._submission.done():
            return None
        with writing_to(self._office.records):
            answered = self._submission.result()
        if self._id is None:
            refusal = f"sbatch refused the job: {self._refusal}."
            if not _PASSING_TROUBLE.search(refusal):
                return InvalidExperimentException(refusal)
            return AllocationLost(refusal) if time.monotonic() > answered + _RETRY_SECONDS else None
        if self._has_exited() and self._has_started:
            return AllocationLost(f"Slurm job {self._id} has ended.")
        if self._has_exited() and not self._has_hurried:  # Only Slurm can say why.
            self._has_hurried = True
            self._queue.hurry()
        self._status = self._queue.status(self._id, answered)
        return self._ending_from(self._status) if self._status else None

    def _ending_from(self, status: Status) -> Exception | None:
        subject, warning = f"Slurm job {self._id}", self._office.config.slurm.warning_seconds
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
            logs = sorted(self._office.records.glob(f"{self._id}_*_log.out"))
            return could_not_start(f"{subject} ({status.state})", logs)
        return None

    def _has_exited(self) -> bool:
        return mail.SCRIPT in self._heard

    def _cancel(self) -> None:
        self._submission.result()
        if self._id is not None:
            commands.output_of("scancel", self._id)
