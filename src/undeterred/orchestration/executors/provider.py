"""What a cluster's scheduler has to give: machines, and a way to talk to an agent on each.

Everything else that running a trial there takes is in `cluster.py` and `agent.py`. A provider
starts one `agent.Agent` on each machine of an allocation, and carries bytes to and from it, in
order and each once.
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
        """For that agent's `take`. If the agent has gone, the next `receive` says so."""

    def receive(self) -> list[tuple[int, bytes]]:
        """What the agents' `step` has returned since the last call, with the node of each.

        It is called every few milliseconds. Raises `AllocationLost` once there is nothing more to
        return, or `UndeterredError` if asking again could not help.
        """

    def release(self) -> None:
        """Give the slots back, and end whatever runs on them."""


class Provider(Protocol):
    # Whether the nodes see the store's folder. If not, trials report over HTTP.
    shares_disk: bool
    # This machine's address as the nodes know it, on which an endpoint may listen for them.
    address: str

    def __init__(self, request: ResourceRequest) -> None: ...

    def capacity(self) -> int:
        """The most allocations to hold or wait for at once. At least 1. It is asked often."""

    def allocate(self) -> Allocation:
        """Raises `UndeterredError` if the request is one that can never be met."""

    def close(self) -> None:
        """Called after every allocation has been released."""
