"""The driver's work: a placement group for each allocation, and an agent on each of its nodes."""

import asyncio
import collections
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

import ray
from ray._private.state import state as global_state
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from undeterred.errors import UndeterredError
from undeterred.orchestration.executors.provider import AllocationLost
from undeterred.orchestration.executors.ray.messages import (
    AgentMessage,
    Allocate,
    Command,
    Ended,
    Granted,
    Join,
    Joined,
    Placed,
    Release,
    Update,
)
from undeterred.orchestration.executors.ray.shape import Shape
from undeterred.orchestration.executors.ray.worker import AgentActor, NodeBundles, locate_bundles

_POLL_SECONDS = 1.0
_CLOSING_SECONDS = 10
_ACTOR: Any = ray.remote(num_cpus=0)(AgentActor)

Emit = Callable[[Joined | Update], None]


def serve(
    join: Join,
    variables: Mapping[str, str | None],
    next_command: Callable[[], Command | None],
    emit: Emit,
) -> None:
    """Run commands until there are no more. Agents start with the `variables`."""
    # An autoscaler's GPU nodes may all be stopped just now.
    resources = [ray.cluster_resources(), global_state.get_max_resources_from_cluster_config()]
    has_gpus = any(amounts.get("GPU") for amounts in resources if amounts)
    resource = "GPU" if has_gpus and join.slots_per_trial else "CPU"
    cluster = _Cluster(Shape(resource, join.slots_per_trial, join.is_single_node), variables, emit)
    emit(Joined(ray.util.get_node_ip_address()))  # type: ignore[no-untyped-call]
    asyncio.run(cluster.serve(f"undeterred experiment {join.experiment_id}", next_command))


class _Cluster:
    def __init__(self, shape: Shape, variables: Mapping[str, str | None], emit: Emit) -> None:
        self.shape = shape
        self.variables = variables
        self.emit = emit
        self._groups: dict[int, _Group] = {}

    async def serve(self, name: str, next_command: Callable[[], Command | None]) -> None:
        coming = asyncio.ensure_future(self._execute(name, next_command))
        while not coming.done():
            self._poll_nodes()
            await asyncio.wait([coming], timeout=_POLL_SECONDS)
        coming.result()

    async def _execute(self, name: str, next_command: Callable[[], Command | None]) -> None:
        holding: set[asyncio.Task[None]] = set()
        while command := await asyncio.to_thread(next_command):
            match command:
                case Allocate(number):
                    self._groups[number] = _Group(self, number, f"{name}.{number}")
                    task = asyncio.create_task(self._groups[number].hold())
                    holding.add(task)
                    task.add_done_callback(holding.discard)
                case AgentMessage(number, node, message) if number in self._groups:
                    self._groups[number].send_queues[node].put_nowait(message)
                case Release(number) if number in self._groups:
                    self._groups.pop(number).end(None)
        for group in self._groups.values():
            group.end(None)
        await asyncio.gather(*holding)

    def _poll_nodes(self) -> None:
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        alive = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
        draining = set(global_state.get_draining_nodes())
        resource = self.shape.resource
        amounts = [has.get(resource, 0) for node, has in alive.items() if node not in draining]
        self.emit(self.shape.capacity_of(amounts))
        for group in self._groups.values():
            group.check_nodes(set(alive), draining)


class _Group:
    def __init__(self, cluster: _Cluster, number: int, name: str) -> None:
        self.send_queues: dict[int, asyncio.Queue[bytes]] = collections.defaultdict(asyncio.Queue)
        self._cluster = cluster
        self._number = number
        self._group = ray.util.placement_group(cluster.shape.bundles, cluster.shape.strategy, name)
        self._actors: dict[str, Any] = {}  # By the id of their node.
        self._has_agents = False
        self._has_ended = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def hold(self) -> None:
        self._begin(self._start_agents())
        await self._has_ended.wait()
        for task in self._tasks:
            task.cancel()
        if self._has_agents:  # The slots are given back last, once nothing runs on them.
            closing = (actor.close.remote() for actor in self._actors.values())
            with contextlib.suppress(asyncio.TimeoutError):
                closed = asyncio.gather(*closing, return_exceptions=True)
                await asyncio.wait_for(closed, _CLOSING_SECONDS)
        ray.util.remove_placement_group(self._group)

    def end(self, error: Exception | None) -> None:
        if error and not self._has_ended.is_set():
            self._cluster.emit(Ended(self._number, error))
        self._has_ended.set()

    def check_nodes(self, alive: set[str], draining: set[str]) -> None:
        for node, actor in self._actors.items():
            if node not in alive:
                self.end(AllocationLost("A node has left the Ray cluster."))
            elif node in draining and self._has_agents:
                actor.drain.remote()

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(self._end_if_failed)
        self._tasks.append(task)

    def _end_if_failed(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            self.end(_explained(error))

    async def _start_agents(self) -> None:
        await self._group.ready()
        self._cluster.emit(Placed(self._number))
        await asyncio.gather(*map(self._start_agent, await locate_bundles(self._group)))
        self._has_agents = True
        self._cluster.emit(Granted(self._number, len(self._actors)))
        for index, actor in enumerate(self._actors.values()):
            self._begin(self._send_to(index, actor))
            self._begin(self._receive_from(index, actor))

    def _start_agent(self, node: NodeBundles) -> Any:
        """Start a node's agent, which runs in the first of its bundles and uses them all."""
        where = PlacementGroupSchedulingStrategy(self._group, node.bundles[0])
        # `step`, `take` and one of the others may all be under way.
        actor = _ACTOR.options(scheduling_strategy=where, max_concurrency=3).remote()
        self._actors[node.node_id] = actor
        slots = len(node.bundles)
        cores = self._cluster.shape.cores(slots, node.resources)
        return actor.start.remote(node.address, node.gpu_ids, slots, cores, self._cluster.variables)

    async def _send_to(self, index: int, actor: Any) -> None:
        while True:  # One at a time, as an actor with threads keeps no order.
            await actor.take.remote(await self.send_queues[index].get())

    async def _receive_from(self, index: int, actor: Any) -> None:
        while True:
            for message in await actor.step.remote():
                self._cluster.emit(AgentMessage(self._number, index, message))


def _explained(error: BaseException) -> Exception:
    """Convert an error to one of our own types, since the supervisor cannot unpickle Ray's."""
    lines = str(error).strip().splitlines() or [repr(error)]
    if isinstance(error, RayTaskError):
        return UndeterredError(f"The agent on a Ray node failed: {error.cause!r}")
    if isinstance(error, RayActorError) and error.actor_init_failed:
        return UndeterredError(f"No agent can start on a Ray node: {lines[-1]}")
    if isinstance(error, RayError):
        return AllocationLost(f"Ray lost a worker or its node. {lines[0]}")
    return UndeterredError(lines[0] if isinstance(error, UndeterredError) else repr(error))
