"""Tell whether this process is rank 0, whichever launcher started it."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

_TASK_NUMBERS = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "JSM_NAMESPACE_RANK")


def is_chief() -> bool:
    if distributed := _process_group():
        return bool(distributed.get_rank() == 0)
    if "RANK" in os.environ:
        return os.environ["RANK"] == "0"
    names = ["LOCAL_RANK", "NODE_RANK", "HOROVOD_RANK"]
    if "MASTER_ADDR" in os.environ or os.environ.get("WORLD_SIZE", "1") != "1":
        names += _TASK_NUMBERS
    return _are_first(names)


def is_in_doubt() -> bool:
    """Whether this process counts as rank 0 only as nothing says yet that it is another rank.

    Slurm and MPI also start tasks that have nothing to do with each other, each with its run.
    """
    is_told = _process_group() or "RANK" in os.environ
    return not (is_told or _are_first(_TASK_NUMBERS)) and is_chief()


def on_joining(notice: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Call `notice` when `torch.distributed` tells this process its rank."""
    from undeterred.tracking.patching import Guard, once_imported, patched

    guard = Guard("ranks")
    around = guard.after(lambda *_, **__: notice())
    # Scripts hold `init_process_group` under names of their own, but it always calls this.
    return once_imported(
        "torch.distributed.distributed_c10d",
        guard,
        lambda module: [patched(module, "_update_default_pg", around)],
    )


def _are_first(names: Iterable[str]) -> bool:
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
