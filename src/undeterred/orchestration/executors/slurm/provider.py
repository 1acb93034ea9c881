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
from undeterred.orchestration.executors.slurm.allocation import SlurmContext
from undeterred.orchestration.executors.slurm.jobs import Jobs
from undeterred.orchestration.executors.slurm.spool import HeartbeatWriter
from undeterred.orchestration.executors.slurm.steps import Steps
from undeterred.system.disk import writing_to

_PROGRAMS = ("sbatch", "srun", "squeue", "scancel", "sinfo")
_POOL_SIZE = 8


class SlurmProvider:
    shares_disk = True

    def __init__(self, request: ResourceRequest) -> None:
        self.address = socket.gethostname()
        experiment = request.experiment
        log_folder = request.home.experiment(experiment.id) / "slurm"
        _require_usable(log_folder)
        job_name = f"undeterred-{experiment.id}-{experiment.uuid[:8]}"
        cancel_all = ["scancel", *commands.named(job_name)]
        for abandoned in log_folder.glob("post-*"):  # By a supervisor that did not live to close.
            commands.output_of(*cancel_all)
            shutil.rmtree(abandoned, ignore_errors=True)

        pool = ThreadPoolExecutor(_POOL_SIZE, "undeterred-slurm")
        spool_root = log_folder / f"post-{uuid.uuid4().hex}"
        context = SlurmContext(request.config, job_name, log_folder, spool_root, pool)
        held = os.environ.get("SLURM_JOB_ID")
        self._source = Steps(context, held) if held else Jobs(context)
        with contextlib.ExitStack() as stack:
            with writing_to(log_folder):
                spool_root.mkdir(mode=0o700, parents=True)  # Whoever writes here can run code.
                context.setup_file.write_text(commands.setting_up(request.config.slurm.setup))
            stack.callback(shutil.rmtree, spool_root, ignore_errors=True)
            stack.callback(HeartbeatWriter(context.heartbeat, cancel_all).close)
            stack.callback(FileRpcServer(request.home, experiment.id).close)
            stack.enter_context(pool)
            self._opened = stack.pop_all()

    def capacity(self) -> int:
        return self._source.capacity

    def allocate(self) -> Allocation:
        return self._source.allocate()

    def close(self) -> None:
        self._opened.close()


def _require_usable(log_folder: Path) -> None:
    for program in _PROGRAMS:
        if shutil.which(program) is None:
            raise InvalidExperimentException(
                f"--executor slurm needs Slurm's {program}, which is not on PATH."
            )
    if special := re.search(r"[%\\\n]", str(log_folder)):
        raise InvalidExperimentException(
            f"Slurm cannot write a log under a path that has {special[0]!r} in it. "
            "Choose another UNDETERRED_HOME."
        )
