"""Ask NVIDIA's driver about GPUs, without starting CUDA in this process."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import pynvml


def visible() -> list[str]:
    """The UUIDs of the GPUs that `CUDA_VISIBLE_DEVICES` allows, in its order."""
    try:
        with _driver():
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            installed = [str(pynvml.nvmlDeviceGetUUID(handle)) for handle in handles]
    except pynvml.NVMLError:
        return []
    return allowed(installed, os.environ.get("CUDA_VISIBLE_DEVICES"))


def allowed(installed: list[str], setting: str | None) -> list[str]:
    """Read the setting as CUDA does: indices or UUID prefixes, up to the first that is neither."""
    if setting is None:
        return installed
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            matches = installed[int(entry) : int(entry) + 1]
        elif entry.startswith("MIG-"):
            matches = [entry]
        else:
            matches = [uuid for uuid in installed if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []  # CUDA does not start when a device is named twice.
        chosen += matches
    return chosen


def in_use(slots: Sequence[str]) -> list[str]:
    """Return the slots that are GPUs on which a process computes. A desktop does not count."""
    busy = []
    for uuid in slots:
        if uuid.startswith(("GPU-", "MIG-")):
            with contextlib.suppress(pynvml.NVMLError), _driver():
                if pynvml.nvmlDeviceGetComputeRunningProcesses(
                    pynvml.nvmlDeviceGetHandleByUUID(uuid)
                ):
                    busy.append(uuid)
    return busy


def name(uuid: str) -> str:
    """Return a GPU's model, or its UUID if the driver does not say."""
    with contextlib.suppress(pynvml.NVMLError), _driver():
        return str(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByUUID(uuid)))
    return uuid


def usage(uuid: str) -> dict[str, float]:
    """A GPU's memory use and load, as far as it reports them: a MIG slice has no load."""
    values = {}
    with contextlib.suppress(pynvml.NVMLError), _driver():
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        values["memory_used_bytes"] = pynvml.nvmlDeviceGetMemoryInfo(handle).used
        values["percent"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    return values


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()
