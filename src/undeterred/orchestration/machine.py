"""The slots that this machine has, and an experiment's part of them."""

import os
from dataclasses import dataclass

import psutil

from undeterred import gpus
from undeterred.config import ExperimentConfig
from undeterred.orchestration.slots import DEFAULT_PRIORITY, Terms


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

    def terms(self, config: ExperimentConfig, capacity: int | None) -> Terms:
        """`capacity` is `--slots`. An experiment may ask for more CPU slots than cores."""
        resources = config.resources
        cores = max(self.cores, capacity or 0, int(resources.slots_per_trial))
        candidates = self.gpus or [f"cpu{index}" for index in range(cores)]
        most = min(limit for limit in (len(candidates), capacity, resources.max_slots) if limit)
        priority = resources.priority or DEFAULT_PRIORITY
        return Terms(candidates, resources.slots_per_trial, most, priority, resources.weight)

    def threads(self, terms: Terms, concurrent_trials: int) -> int:
        """The cores that fall to each process when the experiment runs all the trials it can."""
        if not terms.slots_per_trial:
            return max(self.cores // concurrent_trials, 1)
        trials = min(concurrent_trials, int(terms.most / terms.slots_per_trial))
        if self.gpus:  # Other experiments use the other GPUs, and need their part of the cores.
            return max(int(self.cores / self.slots * min(terms.slots_per_trial, 1)), 1)
        processes = max(trials, 1) * max(int(terms.slots_per_trial), 1)
        return max(int(min(self.cores, terms.most)) // processes, 1)
