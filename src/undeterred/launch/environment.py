"""The variables that a trial's processes start with."""

import contextlib
import json
import os
import socket
import string
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from undeterred.core import ClusterInfo
from undeterred.journal.spec import SPEC_VARIABLE, AttemptSpec, Placement
from undeterred.launch.layer import Layer
from undeterred.launch.shims import SHIMS
from undeterred.runtime.distributed import PORT_VARIABLE, SECRET_VARIABLE
from undeterred.system import secrets
from undeterred.system.home import Home

# Linux refuses to start a program with a longer variable.
_MAX_VARIABLE_BYTES = 128_000
_OF_AN_OUTER_JOB = (
    *(SPEC_VARIABLE, secrets.VARIABLE, PORT_VARIABLE),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "DET_LATEST_CHECKPOINT"),
)
# From these, Lightning, JAX and others would take a trial's ranks to be Slurm's tasks.
_OF_A_SLURM_TASK = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID"),
    *("SUBMITIT_EXECUTOR", "SUBMITIT_FOLDER"),
)
_LOOPBACK = "127.0.0.1"


def inherited() -> dict[str, str]:
    """This process's variables, less any that make it part of another trial or job."""
    variables = {k: v for k, v in os.environ.items() if k not in _OF_AN_OUTER_JOB}
    if paths := variables.get("PYTHONPATH"):  # A trial starts in another folder.
        absolute = (str(Path(path).absolute()) for path in paths.split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(absolute)
    return variables


def for_own_process(home: Home) -> dict[str, str]:
    """Return the variables for a process of ours that works on this store, and on no server."""
    variables = {name: value for name, value in inherited().items() if name != "UNDETERRED_URL"}
    return {**variables, "UNDETERRED_HOME": str(home.root)}


def for_experiment(
    home: Path,
    configured: Mapping[str, str],
    layer: Layer | None = None,
    hash_seed: int | None = None,
) -> dict[str, str]:
    """Return the variables that all an experiment's trials share.

    A configured value may use `$NAME` for an inherited variable, or one configured before it.
    """
    variables = {k: v for k, v in inherited().items() if k not in _OF_A_SLURM_TASK}
    variables["PYTHONUNBUFFERED"] = "1"
    if hash_seed is not None:
        variables["PYTHONHASHSEED"] = str(hash_seed)
    for name, value in configured.items():
        variables[name] = string.Template(value).safe_substitute(variables)
    pythons = [layer.python, layer.base.executable] if layer else [Path(sys.executable)]
    for name, first in (("PYTHONPATH", [SHIMS]), ("PATH", [path.parent for path in pythons])):
        variables[name] = os.pathsep.join(filter(None, [*map(str, first), variables.get(name)]))
    if layer:  # For installers that look for an environment by themselves.
        variables |= {"VIRTUAL_ENV": str(layer.folder), "PIP_USER": "0"}
    return {**variables, "UNDETERRED_HOME": str(home)}


def for_attempt(stored: AttemptSpec, own: secrets.Secrets) -> dict[str, str]:
    """Save an attempt's spec, and return the variables that lead to it and give its secrets."""
    spec_path, spec = stored.save(), stored.revealed(own)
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
    if (placement := spec.placement) and len(placement.addresses) > 1:
        variables["DET_CHIEF_IP"] = placement.addresses[0]
        variables |= {PORT_VARIABLE: str(placement.ports[1]), SECRET_VARIABLE: placement.secret}
    if spec.latest_checkpoint:
        variables["DET_LATEST_CHECKPOINT"] = spec.latest_checkpoint
    short = {name: value for name, value in variables.items() if len(value) < _MAX_VARIABLE_BYTES}
    return short | secrets.for_processes(own)


def for_ranks(base: Mapping[str, str], where: Placement | int) -> list[dict[str, str]]:
    """What torchrun would add for each of this node's ranks. `where` may be just their number.

    Those of one machine talk over loopback only.
    """
    node, counts = (0, [where]) if isinstance(where, int) else (where.node, where.slot_counts)
    own = chief = _LOOPBACK
    if isinstance(where, Placement) and len(counts) > 1:
        own, chief, port = where.addresses[node], where.addresses[0], where.ports[0]
    else:
        (port,) = free_ports(1)
    shared = {
        **_gloo_interface(own),
        **base,
        **dict.fromkeys(("MASTER_ADDR", "DET_CHIEF_IP"), chief),
        "MASTER_PORT": str(port),
        "USE_TORCH_DISTRIBUTED": "True",
        "WORLD_SIZE": str(sum(counts)),
        **dict.fromkeys(("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(counts[node])),
        **dict.fromkeys(("GROUP_WORLD_SIZE", "CROSS_SIZE"), str(len(counts))),
        **dict.fromkeys(("GROUP_RANK", "CROSS_RANK"), str(node)),
    }
    first = sum(counts[:node])
    return [
        {**shared, "RANK": str(first + rank), "LOCAL_RANK": str(rank)}
        for rank in range(counts[node])
    ]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))  # Never listened on.
        return [probe.getsockname()[1] for probe in probes]


def _gloo_interface(address: str) -> dict[str, str]:
    """Name Gloo's interface. By itself it goes by the host's name, which often means loopback."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
