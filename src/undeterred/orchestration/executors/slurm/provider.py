"""Get nodes from Slurm: in new jobs, or in the one that the supervisor runs in."""

import contextlib
import os
import re
import shutil
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from undeterred.errors import InvalidExperimentException
from undeterred.link.file_rpc import FileRpcServer
from undeterred.orchestration.executors.provider import Allocation, ResourceRequest
from undeterred.orchestration.executors.slurm import commands
from undeterred.orchestration.executors.slurm.allocation import Office
from undeterred.orchestration.executors.slurm.heartbeats import HeartbeatWriter
from undeterred.orchestration.executors.slurm.jobs import Jobs
from undeterred.orchestration.executors.slurm.steps import Steps
from undeterred.system.disk import writing_to

_PROGRAMS = ("sbatch", "srun", "squeue", "scancel", "sinfo")
_ERRANDS_AT_ONCE = 8


class SlurmProvider:
    shares_disk = True

    def __init__(self, demand: ResourceRequest) -> None:
        self.address = socket.gethostname()
        experiment = demand.experiment
        records = demand.home.experiment(experiment.id) / "slurm"
        _require_usable(records)
        job_name = f"undeterred-{experiment.id}-{experiment.uuid[:8]}"
        cancel_all = ["scancel", *commands.named(job_name)]
        for abandoned in records.glob("post-*"):  # By a supervisor that did not live to close.
            commands.output_of(*cancel_all)
            shutil.rmtree(abandoned, ignore_errors=True)

        errands = ThreadPoolExecutor(_ERRANDS_AT_ONCE, "undeterred-slurm")
        post = records / f"post-{uuid.uuid4().hex}"
        office = Office(demand.config, job_name, records, post, errands)
        held = os.environ.get("SLURM_JOB_ID")
        self._source = Steps(office, held) if held else Jobs(office)
        with contextlib.ExitStack() as stack:
            with writing_to(records):
                post.mkdir(mode=0o700, parents=True)  # An order is a command to run.
                office.setup_file.write_text(commands.setting_up(demand.config.slurm.setup))
            stack.callback(shutil.rmtree, post, ignore_errors=True)
            stack.callback(HeartbeatWriter(office.heartbeat, cancel_all).close)
            stack.callback(FileRpcServer(demand.home, experiment.id).close)
            stack.enter_context(errands)
            self._opened = stack.pop_all()

    def capacity(self) -> int:
        return self._source.capacity

    def allocate(self) -> Allocation:
        return self._source.allocate()

    def close(self) -> None:
        self._opened.close()


def _require_usable(records: Path) -> None:
    for program in _PROGRAMS:
        if shutil.which(program) is None:
            raise InvalidExperimentException(
                f"--executor slurm needs Slurm's {program}, which is not on PATH."
            )
    if special := re.search(r"[%\\\n]", str(records)):
        raise InvalidExperimentException(
            f"Slurm cannot write a log under a path that has {special[0]!r} in it. "
            "Choose another UNDETERRED_HOME."
        )
