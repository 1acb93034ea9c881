"""Run Slurm's commands, and write the shell that sets a node up."""

import os
import shlex
import subprocess
from collections.abc import Sequence

from undeterred.errors import UndeterredError
from undeterred.system.masking import Masker

# Slurm's commands take defaults from these, which could hide a job or reshape a step.
_OF_DEFAULTS = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

# A node's task is to have all that the job has there, and to take the others with it if it dies.
FOR_EVERY_STEP = (
    *("--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"),
    *("--export=ALL", "--kill-on-bad-exit=1"),
)


def environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _OF_THE_CLUSTER or not name.startswith(_OF_DEFAULTS)
    }


def output_of(*command: str) -> str:
    result = subprocess.run(
        command,
        env=environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C is for the supervisor alone.
        check=False,
    )
    if result.returncode:
        raise UndeterredError(f"{command[0]} failed: {in_one_line(result.stderr)}")
    return result.stdout


def in_one_line(complaint: str) -> str:
    lines = (line.rpartition("error: ")[2].strip() for line in complaint.splitlines())
    return "; ".join(filter(None, lines))


def named(job_name: str) -> list[str]:
    """The options with which `squeue` and `scancel` pick this user's jobs of that name."""
    return [f"--user={os.getuid()}", f"--name={job_name}"]


def setting_up(lines: Sequence[str]) -> str:
    """Bash that runs each line by itself, and stops at the first that fails."""
    complain = "printf 'This line of slurm.setup failed: %s\\n'"
    return "".join(
        f"eval {shlex.quote(line)} || {{ {complain} {shlex.quote(shown)}; exit 1; }}\n"
        for line, shown in zip(lines, Masker().value(lines), strict=True)
    )
