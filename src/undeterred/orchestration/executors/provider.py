"""The interface to a cluster's scheduler, which gives machines and a channel to each.

A provider starts one `agent.Agent` on each machine of an allocation, and carries bytes to and from
it, in order and once. Everything else that a trial needs there is in `cluster.py` and `agent.py`.
"""

from dataclasses import dataclass, field
from typing import Protocol

from undeterred.catalog.rows import ExperimentRow
from undeterred.config import ExperimentConfig
from undeterred.system.home import Home
from undeterred.system.secrets import Secrets


class AllocationLost(Exception):
    """A machine has gone, or the scheduler took it back. That is no fault of the trial's."""


@dataclass(frozen=True)
class ResourceRequest:
    """An experiment that needs machines. A provider's constructor takes this alone."""

    home: Home
    experiment: ExperimentRow
    # Unlike the experiment's own, this has the secrets in it.
    config: ExperimentConfig
    secrets: Secrets = field(default_factory=Secrets)


class Allocation(Protocol):
    """`resources.slots_per_trial` slots, which carry one trial after another. No call waits."""

    @property
    def nodes(self) -> int | None:
        """How many agents it has, numbered from 0. None until that is known."""

    @property
    def waiting_for(self) -> str:
        """Why it has not been granted yet, in words that can follow "Waiting for"."""

    def send(self, node: int, message: bytes) -> None:
        """Send a message to a node's agent. If the agent has gone, the next `receive` raises."""

    def receive(self) -> list[tuple[int, bytes]]:
        """What the agents' `step` has returned since the last call, with the node of each.

        It is called every few milliseconds. Raises `AllocationLost` once there is nothing more to
        return, or `UndeterredError` if asking again could not help.
        """

    def release(self) -> None:
        """Release the slots, and end whatever runs on them."""


class Provider(Protocol):
    """Gets allocations from one kind of cluster."""

    # Whether the nodes see the store's folder. If not, trials report over HTTP.
    shares_disk: bool
    # This machine's address as the nodes know it, on which an endpoint may listen for them.
    address: str

    def __init__(self, request: ResourceRequest) -> None: ...

    def capacity(self) -> int:
        """The most allocations to hold or wait for at once. At least 1. It is asked often."""

    def allocate(self) -> Allocation:
        """Request an allocation. Raises `UndeterredError` if the request can never be met."""

    def close(self) -> None:
        """Called after every allocation has been released."""
