"""Tell whether this process is rank 0, whichever launcher started it."""

import os
import sys
from typing import Any


def is_chief() -> bool:
    if distributed := _process_group():
        return bool(distributed.get_rank() == 0)
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    names = ["LOCAL_RANK", "NODE_RANK", "HOROVOD_RANK"]
    # Slurm and MPI also start tasks that have nothing to do with each other, each with its run.
    if "MASTER_ADDR" in os.environ:
        names += ["SLURM_PROCID", "OMPI_COMM_WORLD_RANK"]
    return all(os.environ.get(name, "0") in ("0", "-1") for name in names)


def broadcast(value: Any) -> Any:
    """Rank 0's value, where `torch.distributed` joins the ranks. Every rank must call it."""
    values = [value]
    if (distributed := _process_group()) and distributed.get_world_size() > 1:
        distributed.broadcast_object_list(values)
    return values[0]


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    is_joined = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if is_joined else None
