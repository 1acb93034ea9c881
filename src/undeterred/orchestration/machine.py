"""The slots that this machine has."""

import os
from dataclasses import dataclass

import psutil

from undeterred import gpus


@dataclass(frozen=True)
class Machine:
    """A slot is a GPU, or a CPU core where there is none."""

    gpus: list[str]
    cores: int

    @classmethod
    def detect(cls) -> "Machine":
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        return cls(gpus.visible(), cores)

    @property
    def slots(self) -> int:
        return len(self.gpus) or self.cores
