"""Tell whether this process is rank 0, whichever launcher started it."""

import os
import sys


def is_chief() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    names = ["LOCAL_RANK", "NODE_RANK", "HOROVOD_RANK"]
    # Slurm and MPI also start tasks that have nothing to do with each other, each with its run.
    if "MASTER_ADDR" in os.environ:
        names += ["SLURM_PROCID", "OMPI_COMM_WORLD_RANK"]
    return all(os.environ.get(name, "0") in ("0", "-1") for name in names)
