"""The variables that a trial's processes start with."""

import json
import os
import socket
import string
import sys
from collections.abc import Mapping
from pathlib import Path

from undeterred.core import ClusterInfo
from undeterred.launch.layer import SHIMS, Layer
from undeterred.store.link import SPEC_VARIABLE, AttemptSpec

# Linux refuses to start a program with a longer variable.
_MAX_VARIABLE_BYTES = 128_000
_OF_AN_OUTER_JOB = (SPEC_VARIABLE, "RANK", "WORLD_SIZE", "LOCAL_RANK", "DET_LATEST_CHECKPOINT")


def inherited() -> dict[str, str]:
    """This process's variables, less any that make it part of another trial or job."""
    variables = {k: v for k, v in os.environ.items() if k not in _OF_AN_OUTER_JOB}
    if paths := variables.get("PYTHONPATH"):  # A trial starts in another folder.
        absolute = (str(Path(path).absolute()) for path in paths.split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(absolute)
    return variables


def for_experiment(
    home: Path, configured: Mapping[str, str], layer: Layer | None = None
) -> dict[str, str]:
    """A configured value may use `$NAME` for an inherited variable, or one configured before it."""
    variables = {**inherited(), "PYTHONUNBUFFERED": "1"}
    for name, value in configured.items():
        variables[name] = string.Template(value).safe_substitute(variables)
    pythons = [layer.python, layer.base.executable] if layer else [Path(sys.executable)]
    for name, first in (("PYTHONPATH", [SHIMS]), ("PATH", [path.parent for path in pythons])):
        variables[name] = os.pathsep.join(filter(None, [*map(str, first), variables.get(name)]))
    if layer:  # For installers that look for an environment by themselves.
        variables |= {"VIRTUAL_ENV": str(layer.folder), "PIP_USER": "0"}
    return {**variables, "UNDETERRED_HOME": str(home)}


def for_attempt(spec: AttemptSpec, spec_path: Path) -> dict[str, str]:
    info = ClusterInfo(spec)
    variables = {
        SPEC_VARIABLE: str(spec_path),
        "DET_MASTER": info.master_url,
        "DET_CLUSTER_ID": info.cluster_id,
        "DET_AGENT_ID": info.agent_id,
        "DET_TASK_ID": info.task_id,
        "DET_ALLOCATION_ID": info.allocation_id,
        "DET_TASK_TYPE": info.task_type,
        "DET_EXPERIMENT_ID": str(spec.experiment_id),
        "DET_TRIAL_ID": str(spec.trial_id),
        "DET_TRIAL_RUN_ID": str(spec.number),
        "DET_TRIAL_SEED": str(spec.seed),
        "DET_STEPS_COMPLETED": str(spec.steps_completed),
        "DET_SLOT_IDS": json.dumps(spec.slots),
        "DET_USE_GPU": json.dumps(bool(spec.gpu_uuids)),
        "DET_HPARAMS": json.dumps(spec.hparams),
        "DET_EXPERIMENT_CONFIG": json.dumps(spec.config),
    }
    if spec.latest_checkpoint:
        variables["DET_LATEST_CHECKPOINT"] = spec.latest_checkpoint
    return {name: value for name, value in variables.items() if len(value) < _MAX_VARIABLE_BYTES}


def for_ranks(size: int, base: Mapping[str, str]) -> list[dict[str, str]]:
    """What torchrun would add for each rank of one machine. They talk over loopback only."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared = {
        "GLOO_SOCKET_IFNAME": loopback,
        **base,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "DET_CHIEF_IP": "127.0.0.1",
        "USE_TORCH_DISTRIBUTED": "True",
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(size)),
        **dict.fromkeys(("GROUP_WORLD_SIZE", "CROSS_SIZE"), "1"),
        **dict.fromkeys(("GROUP_RANK", "CROSS_RANK"), "0"),
    }
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)]
