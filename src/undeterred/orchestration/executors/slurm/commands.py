"""Run Slurm's commands, and prepare their options and the shell that sets a node up."""

import os
import re
import shlex
import subprocess
from collections.abc import Sequence

from undeterred.errors import InvalidExperimentException, UndeterredError
from undeterred.system.masking import Masker

# Slurm's commands take defaults from these, which could hide a job or reshape a step.
_OF_DEFAULTS = ("SLURM_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_")
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

# A node's task is to have all that the job has there, and to take the others with it if it dies.
FOR_EVERY_STEP = (
    *("--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"),
    *("--export=ALL", "--kill-on-bad-exit=1"),
)
_OPTION = re.compile(r"(?:(--[a-z][\w-]*)(?:=|\s+|$)|(-[A-Za-z])\s*)(.*)", re.DOTALL)
_QUOTED = re.compile(r"""(["'])([^"']*)\1""")
_FOR_GPUS = "GPUs follow from resources.slots_per_trial and slurm.gpu_type"
_RESERVED = {
    "nodes and tasks follow from resources.slots_per_trial and slurm.slots_per_node": (
        "-N --nodes -n --ntasks --ntasks-per-node --tasks-per-node --ntasks-per-core "
        "--ntasks-per-socket --ntasks-per-gpu"
    ),
    _FOR_GPUS: "-G --gpus --gpus-per-node --gpus-per-task --gpus-per-socket",
    "use resources.resource_pool": "-p --partition",
    "use slurm.warning_seconds": "--signal",
    "a job's output goes to the trial's log": "-o --output -e --error -i --input --open-mode",
    "an experiment finds its jobs by their name": "-J --job-name",
    "name the cluster in SLURM_CLUSTERS": "-M --clusters",
    "the supervisor submits and follows each job itself": (
        "-a --array --requeue --wrap -W --wait --parsable -Q --quiet --test-only "
        "-h --help --usage -V --version"
    ),
}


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


def in_one_line(stderr: str) -> str:
    lines = (line.rpartition("error: ")[2].strip() for line in stderr.splitlines())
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


def sbatch_options(written: Sequence[str]) -> list[str]:
    """Check `slurm.sbatch_args`, and refuse the options that the executor sets for itself.

    Each item is one option. Its value reaches sbatch as it is, with no shell in between.
    """
    arguments = []
    for item in written:
        if "\0" in item or not (match := _OPTION.fullmatch(item.strip())):
            raise InvalidExperimentException(
                f"Each of slurm.sbatch_args must be one option, such as --time=60, not {item!r}."
            )
        name, value = match[1] or match[2], match[3]
        if quoted := _QUOTED.fullmatch(value):  # As it would be on an #SBATCH line.
            value = quoted[2]
        if reason := _why_reserved(name, value):
            raise InvalidExperimentException(f"slurm.sbatch_args cannot have {name}: {reason}.")
        arguments.append(f"{name}={value}" if match[1] and value else name + value)
    return arguments


def _why_reserved(name: str, value: str) -> str | None:
    if name == "--gres" and re.search(r"(^|[,:/])gpu\b", value):
        return _FOR_GPUS
    for reason, options in _RESERVED.items():
        # sbatch takes any beginning of a long option for the whole.
        if any(option.startswith(name) for option in options.split()):
            return reason
    return None
