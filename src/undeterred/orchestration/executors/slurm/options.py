"""Read `slurm.sbatch_args`, and refuse the options that the executor has to set for itself."""

import re
from collections.abc import Sequence

from undeterred.errors import InvalidExperimentException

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


def for_sbatch(written: Sequence[str]) -> list[str]:
    """Each item is one option. Its value reaches sbatch as it is, with no shell in between."""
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
