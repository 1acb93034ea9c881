"""A trial's slots, in Ray's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from undeterred.orchestration.executors.ray.messages import Capacity

# Ray counts a resource in these parts of one.
_PARTS = 10_000


@dataclass(frozen=True)
class Shape:
    resource: str
    slots: float
    is_single_node: bool

    @property
    def share(self) -> float:
        """The part of a GPU or CPU in each bundle, rounded down so that three thirds fit."""
        return max(int(min(self.slots, 1) * _PARTS + 1e-6), 1) / _PARTS

    @property
    def bundles(self) -> list[dict[str, float]]:
        if not self.slots:
            return [{"memory": 1}]  # A bundle cannot be empty, and nobody will miss one byte.
        return [{self.resource: self.share}] * max(int(self.slots), 1)

    @property
    def strategy(self) -> str:
        return "STRICT_PACK" if self.is_single_node else "PACK"

    def cores(self, bundles: int, node: Mapping[str, float]) -> int:
        """Return the cores for bundles on a node: the same part of its CPUs as of its GPUs."""
        fraction = bundles * min(self.slots, 1) / node[self.resource] if self.slots else 0
        return max(round(node.get("CPU", 0) * fraction), 1)

    def capacity_of(self, on_nodes: Sequence[float]) -> Capacity:
        """Return the capacity of a cluster, given how much of the resource each node has."""
        total = sum(on_nodes)
        if not self.slots:
            return Capacity(int(total), "Ray to choose a node")
        if self.slots < 1:
            fits = int(total) * int(1 / self.share)
        else:
            pools = on_nodes if self.is_single_node else [total]
            fits = sum(int(pool // self.slots) for pool in pools)
        need = f"{self.slots:g} {self.resource}{'s' * (self.slots != 1)}"
        if fits:
            return Capacity(fits, f"Ray to grant {need} of its {total:g}")
        if self.is_single_node:
            most = max(on_nodes, default=0)
            return Capacity(0, f"{need} on one node, as Ray's largest has only {most:g}")
        return Capacity(0, f"{need}, as Ray's nodes have only {total:g} in all")
