"""Spread a trial's slots over nodes, the same number on each."""

import logging
import math
import os
import re
from dataclasses import dataclass

from undeterred.config import ExperimentConfig
from undeterred.errors import InvalidExperimentException
from undeterred.orchestration.executors.slurm import commands

logger = logging.getLogger(__name__)

_GPUS = re.compile(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)")


@dataclass(frozen=True)
class Size:
    """What one node has."""

    cores: int
    gpus: int


@dataclass(frozen=True)
class Shape:
    nodes: int
    slots_per_node: int
    on_gpus: bool

    @classmethod
    def of(cls, config: ExperimentConfig, sizes: list[Size]) -> "Shape":
        """On as few nodes of these sizes as it can, unless the config says how many."""
        slurm, asked = config.slurm, config.resources.slots_per_trial
        if not asked:
            return cls(1, 0, on_gpus=False)
        slots = math.ceil(asked)
        if slots != asked:
            logger.warning("resources.slots_per_trial is %s, but Slurm gives whole slots.", asked)
        if slurm.slot_type == "cpu" and slurm.gpu_type:
            logger.warning("slurm.gpu_type is ignored, as slurm.slot_type is cpu.")
        has_gpus = bool(slurm.gpu_type) or any(size.gpus for size in sizes)
        on_gpus = slurm.slot_type == "cuda" if slurm.slot_type else has_gpus

        if slurm.slots_per_node:
            each = min(slurm.slots_per_node, slots)
            if slots % each:
                raise InvalidExperimentException(
                    f"resources.slots_per_trial ({slots}) must be a multiple of "
                    f"slurm.slots_per_node ({each})."
                )
            if config.resources.is_single_node and each < slots:
                raise InvalidExperimentException(
                    f"resources.is_single_node is set, but {slots} slots do not fit in "
                    f"slurm.slots_per_node ({each})."
                )
        elif config.resources.is_single_node:
            each = slots
        else:
            most = max((size.gpus if on_gpus else size.cores for size in sizes), default=0)
            each = max(count for count in range(1, (most or slots) + 1) if not slots % count)
        return cls(slots // each, each, on_gpus)


def sizes_in_partition(config: ExperimentConfig) -> list[Size]:
    """Those of all the nodes where it is not listed, as a site may route jobs by itself."""
    listing = commands.output_of("sinfo", "--all", "--exact", "--noheader", "--format=%P|%c|%G")
    rows = [line.split("|") for line in listing.splitlines() if line.count("|") == 2]
    named = config.resources.resource_pool or os.environ.get("SBATCH_PARTITION")
    chosen = [
        row
        for row in rows
        if (row[0].rstrip("*") in named.split(",") if named else row[0].endswith("*"))
    ]
    return [
        Size(int(cores.rstrip("+")), _count_gpus(resources, config.slurm.gpu_type))
        for _, cores, resources in chosen or rows
    ]


def _count_gpus(resources: str, wanted: str | None) -> int:
    return sum(int(count) for kind, count in _GPUS.findall(resources) if wanted in (None, kind))
