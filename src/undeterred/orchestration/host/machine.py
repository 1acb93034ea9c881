"""The slots that this machine has, and an experiment's part of them."""

import os
from dataclasses import dataclass, replace
from typing import Any

import psutil

from undeterred.config import ExperimentConfig, load_site
from undeterred.orchestration.host import slots as queue
from undeterred.orchestration.host.slots import DEFAULT_PRIORITY, WHOLE, Terms
from undeterred.system import gpus


@dataclass(frozen=True)
class Machine:
    """This machine's slots. A slot is a GPU, or a CPU core where there is none."""

    gpus: list[str]
    cores: int
    slots_per_user: int | None = None

    @classmethod
    def detect(cls) -> "Machine":
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
        if hasattr(os, "sched_getaffinity"):
            cores = min(cores, len(os.sched_getaffinity(0)))
        # Slurm need not bind a job to the CPUs that it has given it.
        cores = min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE") or cores))
        return cls(gpus.visible(), cores, load_site().slots_per_user)

    @property
    def slots(self) -> int:
        return len(self.gpus) or self.cores

    def terms_for(self, count: float, capacity: int | None = None) -> Terms:
        """Return the terms for `count` slots a trial, within `capacity`, which is `--slots`.

        There are as many CPU slots as anyone asks for.
        """
        cores = max(self.cores, capacity or 0, int(count))
        candidates = self.gpus or [f"cpu{index}" for index in range(cores)]
        most = min(limit for limit in (len(candidates), capacity, self.slots_per_user) if limit)
        return Terms(candidates, count, most, most_for_user=self.slots_per_user)

    def terms(self, config: ExperimentConfig, capacity: int | None) -> Terms:
        resources = config.resources
        terms = self.terms_for(resources.slots_per_trial, capacity)
        return replace(
            terms,
            most=min(terms.most, resources.max_slots or terms.most),
            priority=resources.priority or DEFAULT_PRIORITY,
            weight=resources.weight,
        )

    def occupancy(self) -> list[dict[str, Any]]:
        """A row for each holder of each slot, for each other slot, and for each who waits."""

        def row(
            slot: str | None, state: str, claim: queue.Claim | None = None, amount: int = 0
        ) -> Any:
            holder = (claim.user, claim.pid, claim.purpose) if claim else (None, None, None)
            values = (slot, state, amount / WHOLE or None, *holder)
            return dict(zip(("slot", "state", "amount", "user", "pid", "for"), values, strict=True))

        claims = queue.claims()
        own = self.terms_for(1).candidates
        outside = queue.computing_on(own)
        rows = []
        for slot in dict.fromkeys([*own, *(slot for claim in claims for slot in claim.held)]):
            held = [row(slot, "held", c, c.held[slot]) for c in claims if slot in c.held]
            rows += held or [row(slot, "used outside" if slot in outside else "free")]
        waiting = sorted((c for c in claims if c.is_waiting), key=queue.Claim.place_in_queue)
        return rows + [row(None, "waiting", c, c.share * c.count) for c in waiting]

    def threads(self, terms: Terms, concurrent_trials: int) -> int:
        """The cores that fall to each process when the experiment runs all the trials it can."""
        if not terms.slots_per_trial:
            return max(self.cores // concurrent_trials, 1)
        trials = min(concurrent_trials, int(terms.most / terms.slots_per_trial))
        if self.gpus:  # Other experiments use the other GPUs, and need their part of the cores.
            return max(int(self.cores / self.slots * min(terms.slots_per_trial, 1)), 1)
        processes = max(trials, 1) * max(int(terms.slots_per_trial), 1)
        return max(int(min(self.cores, terms.most)) // processes, 1)
