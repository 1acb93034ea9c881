"""Find out where a placement group's bundles are. Only what runs in one learns which GPU it has."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from undeterred._version import __version__
from undeterred.errors import UndeterredError


@dataclass
class Site:
    """A node, and the part of a group that it has."""

    node_id: str
    address: str
    resources: dict[str, float]
    bundles: list[int] = field(default_factory=list)
    gpu_ids: list[str] = field(default_factory=list)


async def sites_of(group: PlacementGroup) -> list[Site]:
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
    sites: dict[str, Site] = {}
    for index, (node_id, version, gpu_ids) in enumerate(answers):
        site = sites.setdefault(node_id, Site(node_id, *nodes[node_id]))
        if version != __version__:
            found = f"Undeterred {version}" if version else "no Undeterred"
            raise UndeterredError(
                f"The Ray node at {site.address} has {found}. Install {__version__}, as this "
                "machine has, in the Python that runs Ray there."
            )
        site.bundles.append(index)
        site.gpu_ids += map(str, gpu_ids)
    return list(sites.values())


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
