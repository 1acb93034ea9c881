"""What the supervisor and its Ray driver tell each other."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LocalRay:
    """The size of a cluster of one node, which the driver starts."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Join:
    """The supervisor's first message."""

    cluster: str | LocalRay
    experiment_id: int
    slots_per_trial: float
    is_single_node: bool


@dataclass(frozen=True)
class Joined:
    address: str


@dataclass(frozen=True)
class Capacity:
    """How many allocations would fill the cluster, and why one more may have to wait."""

    fits: int
    shortage: str


@dataclass(frozen=True)
class Allocate:
    allocation: int


@dataclass(frozen=True)
class Placed:
    allocation: int


@dataclass(frozen=True)
class Granted:
    allocation: int
    nodes: int


@dataclass(frozen=True)
class AgentMessage:
    """A message to an agent, or from one."""

    allocation: int
    node: int
    message: bytes


@dataclass(frozen=True)
class Ended:
    allocation: int
    error: Exception


@dataclass(frozen=True)
class Release:
    allocation: int


Command = Allocate | AgentMessage | Release
Update = Capacity | Placed | Granted | AgentMessage | Ended
