"""What runs on a Ray node: a probe that locates a bundle, and the actor around the agent."""

import asyncio
import os
import signal
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from undeterred._version import __version__
from undeterred.errors import UndeterredError
from undeterred.orchestration.executors.agent import Agent
from undeterred.system import gpus

_STEP_SECONDS = 1.0
# Ray sets these in a worker, which would leave a trial one thread and Ray's own debugger.
_SET_BY_RAY = ("OMP_NUM_THREADS", "PYTHONBREAKPOINT")


class AgentActor:
    """An actor around an agent. Ray calls it from several threads, and the agent works in one."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, initializer=_unblock_signals)

    def start(
        self,
        address: str,
        gpu_ids: list[str],
        slots: int,
        cores: int,
        variables: Mapping[str, str | None],
    ) -> None:
        own = {**dict.fromkeys(_SET_BY_RAY), "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)}
        for name, value in {**variables, **own}.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        # Ray numbers GPUs as the driver does and CUDA may not, but a UUID means the same to all.
        uuids = gpus.visible()
        names = uuids if len(uuids) == len(gpu_ids) else gpu_ids
        self._agent = self._thread.submit(Agent, address, names, slots, cores).result()

    def take(self, message: bytes) -> None:
        self._agent.take(message)

    def step(self) -> list[bytes]:
        return self._thread.submit(self._agent.step, _STEP_SECONDS).result()

    def drain(self) -> None:
        self._agent.drain()

    def close(self) -> None:
        self._thread.submit(self._agent.close).result()


def _unblock_signals() -> None:
    """Unblock SIGINT, which Ray's processes block and a trial would inherit blocked."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


@dataclass
class NodeBundles:
    """A node, and the part of a group that it has."""

    node_id: str
    address: str
    resources: dict[str, float]
    bundles: list[int] = field(default_factory=list)
    gpu_ids: list[str] = field(default_factory=list)


async def locate_bundles(group: PlacementGroup) -> list[NodeBundles]:
    """Find each bundle's node and GPU, which only a task that runs in the bundle can learn."""
    probes = (
        _PROBE.options(
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
        ).remote()
        for index, bundle in enumerate(group.bundle_specs)
    )
    answers = await asyncio.gather(*probes)
    known = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = {node["NodeID"]: (node["NodeManagerAddress"], node["Resources"]) for node in known}
    located: dict[str, NodeBundles] = {}
    for index, (node_id, version, gpu_ids) in enumerate(answers):
        node = located.setdefault(node_id, NodeBundles(node_id, *nodes[node_id]))
        if version != __version__:
            found = f"Undeterred {version}" if version else "no Undeterred"
            raise UndeterredError(
                f"The Ray node at {node.address} has {found}. Install {__version__}, as this "
                "machine has, in the Python that runs Ray there."
            )
        node.bundles.append(index)
        node.gpu_ids += map(str, gpu_ids)
    return list(located.values())


def _make_probe() -> Any:
    # A nested function travels as code, so it runs where Undeterred is missing.
    def probe() -> tuple[str, str | None, Any]:
        version: str | None
        try:
            from undeterred._version import __version__ as version
        except ImportError:
            version = None
        return ray.get_runtime_context().get_node_id(), version, ray.get_gpu_ids()

    # With no limit on its calls the worker stays, and becomes the node's host.
    return ray.remote(num_cpus=0, max_calls=0, max_retries=0)(probe)


_PROBE = _make_probe()
