"""Reserving devices for an engine, and placing its actors on them."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray._private.state import available_resources_per_node, state
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from actors.base import Actor, log
from actors.supervision.child import spawn
from actors.supervision.waiting import abandon, within
from contracts.errors import StartupError
from contracts.settings import Settings
from contracts.shard import Topology
from scheduling.recovery.topologies import place_ranks

_REMINDER_SECONDS = 10.0
_ACTOR_START_SECONDS = 60.0  # on a busy host; an actor that takes longer has found no free GPU
_BUSY_SECONDS = 30.0  # for another engine to leave, on a cluster that can't grow


@dataclass(frozen=True)
class Placement:
    group: PlacementGroup
    resource: str  # "GPU" or "CPU"; each rank takes one
    bundle_of_rank: list[int]  # A shrunk engine leaves some of the group unused.

    @property
    def ranks(self) -> int:
        return len(self.bundle_of_rank)

    def options(self, rank: int, owner: bool) -> dict[str, Any]:
        """The KV manager owns the rank's device. Its workers only join the bundle."""
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle_of_rank[rank])
        taken = {"num_gpus" if self.resource == "GPU" else "num_cpus": 1} if owner else {}
        return {"scheduling_strategy": strategy, **taken}

    def release(self) -> None:
        ray.util.remove_placement_group(self.group)

    def reserved(self) -> Counter[str]:
        """The group's devices on each node that is alive."""
        return Counter(node for _, node in self._devices())

    def has_lost_node(self) -> bool:
        return not {bundle for bundle, _ in self._devices()}.issuperset(self.bundle_of_rank)

    def rearranged(self, topology: Topology) -> "Placement | None":
        """Other ranks in the same group, if it has enough devices left."""
        # Other things being equal, the bundles that have served are taken first.
        devices = sorted(self._devices(), key=lambda device: device[0] not in self.bundle_of_rank)
        if len(devices) < topology.gpus:
            return None
        bundles: dict[str, list[int]] = {}
        for bundle, node in devices:
            bundles.setdefault(node, []).append(bundle)
        nodes = place_ranks({node: len(own) for node, own in bundles.items()}, topology)
        return replace(self, bundle_of_rank=[bundles[node].pop(0) for node in nodes])

    def _devices(self) -> list[tuple[int, str]]:
        """The bundle and node of each. A lost node's are left out until Ray finds another."""
        table = ray.util.placement_group_table(self.group)
        return [
            (bundle, node)
            for bundle, node in sorted(table["bundles_to_node_id"].items())
            for _ in range(int(table["bundles"][bundle][self.resource]))
            if node
        ]


def decide_device(settings: Settings) -> Settings:
    if settings.device != "auto":
        return settings
    device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
    return settings.model_copy(update={"device": device})


def resource_of(settings: Settings) -> str:
    return "GPU" if settings.device == "cuda" else "CPU"


def free_by_node(resource: str) -> Counter[str]:
    nodes = available_resources_per_node()
    return Counter({node: int(free.get(resource, 0)) for node, free in nodes.items()})


def plan_bundles(free: Sequence[int], tp_size: int, stages: int) -> list[int]:
    """Bundle sizes in rank order: a whole stage where a node has room, else each node's share."""
    nodes = place_ranks(dict(enumerate(free)), Topology(tp_size, stages))
    places = [(rank // tp_size, node) for rank, node in enumerate(nodes)]
    return list(Counter(places).values())


def split_stages(node_of_rank: Sequence[str], tp_size: int) -> list[int]:
    """The pipeline stages whose tensor-parallel ranks are on more than one node."""
    starts = range(0, len(node_of_rank), tp_size)
    nodes_of_stage = [set(node_of_rank[start : start + tp_size]) for start in starts]
    return [stage for stage, nodes in enumerate(nodes_of_stage) if len(nodes) > 1]


async def reserve(settings: Settings, timeout: float = 0.0) -> Placement:
    """Take a device for each rank, waiting up to `timeout` seconds for missing nodes to join.

    The caller must be the Serve replica: Ray frees a placement group with no other actor.
    """
    resource = resource_of(settings)
    tp_size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    growth = (state.get_max_resources_from_cluster_config() or {}).get(resource, 0)
    started = time.monotonic()
    while True:
        free = list(free_by_node(resource).values())
        total = int(ray.cluster_resources().get(resource, 0))
        shortage = (
            f"The engine needs {settings.ranks} {resource}s ({tp_size} tensor-parallel x {stages} "
            f"pipeline-parallel). The cluster has {total}, of which {sum(free)} are free"
        )
        can_grow = growth > total and growth >= settings.ranks
        patience = timeout if total < settings.ranks else max(timeout, _BUSY_SECONDS)
        if not can_grow and time.monotonic() - started >= patience:
            raise StartupError(
                f"{shortage}. Add nodes, free some, or lower the parallel sizes. If nodes are "
                "still joining, raise placement_timeout."
            )
        if sum(free) < settings.ranks:
            # Bundles that no node can hold yet are what makes the autoscaler add some.
            free = [_node_size(resource, tp_size)] * settings.ranks
        sizes = plan_bundles(free, tp_size, stages)
        group = ray.util.placement_group([{resource: size} for size in sizes], strategy="PACK")
        bundle_of_rank = [bundle for bundle, size in enumerate(sizes) for _ in range(size)]
        placement = Placement(group, resource, bundle_of_rank)
        placed = asyncio.ensure_future(asyncio.to_thread(group.wait, _REMINDER_SECONDS))
        try:
            if await placed:
                _warn_of_split_stages(placement, tp_size)
                return placement
        except asyncio.CancelledError:
            placement.release()
            raise
        placement.release()
        log.warning(f"{shortage}; waiting{' for the autoscaler' if can_grow else ''}.")


def _warn_of_split_stages(placement: Placement, tp_size: int) -> None:
    node_of_bundle = ray.util.placement_group_table(placement.group)["bundles_to_node_id"]
    node_of_rank = [node_of_bundle[bundle] for bundle in placement.bundle_of_rank]
    for stage in split_stages(node_of_rank, tp_size):
        log.warning(
            f"The {tp_size} tensor-parallel ranks of stage {stage} are on several nodes, so every "
            "layer waits twice for the network. For speed, lower tensor_parallel_size to the "
            f"{placement.resource}s that one node has free, and raise pipeline_parallel_size."
        )


def _node_size(resource: str, default: int) -> int:
    config = state.get_cluster_config()
    sizes = (
        [kind.resources.get(resource, 0) for kind in config.node_group_configs] if config else []
    )
    sizes += [node["Resources"].get(resource, 0) for node in ray.nodes() if node["Alive"]]
    return int(max(sizes, default=0)) or default


async def quarantine(node_id: str, label: str) -> Any:
    """An actor that keeps a free GPU from being used while its handle lives, or None.

    Ray can't be asked for a certain GPU, so this takes the node's free ones until it gets that one.
    """
    others = []
    on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
    try:
        while True:
            others.append(spawn(Actor, num_gpus=1, scheduling_strategy=on_node))
            answer = asyncio.ensure_future(others[-1].gpu.remote())
            if not await within([answer], _ACTOR_START_SECONDS) or answer.exception():
                abandon(answer)
                return None
            if answer.result() == label:
                return others.pop()
    finally:
        for holder in others:
            ray.kill(holder)
