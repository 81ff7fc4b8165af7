"""The topologies that an engine may take, and where their ranks go."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from contracts.shard import Topology

Node = TypeVar("Node")


def place_ranks(free: Mapping[Node, int], topology: Topology) -> list[Node]:
    """Each rank's node. A stage takes the fullest node that has room for it, else several."""
    free = dict(free)
    nodes: list[Node] = []
    for _ in range(topology.stages):
        missing = topology.tp_size
        while missing:
            roomy = [node for node, count in free.items() if count >= missing]
            node = min(roomy, key=free.__getitem__) if roomy else max(free, key=free.__getitem__)
            taken = min(missing, free[node])
            nodes += [node] * taken
            free[node] -= taken
            missing -= taken
    return nodes


def has_whole_stages(gpus: Mapping[Node, int], topology: Topology) -> bool:
    """Whether no stage would have to span nodes."""
    return sum(count // topology.tp_size for count in gpus.values()) >= topology.stages


def best_topology(
    full: Topology,
    min_gpus: int,
    gpus: Mapping[Node, int],
    works: Callable[[Topology], bool],
    prefers_whole_stages: bool = True,
) -> Topology | None:
    """The best that `gpus` allow, of `full` and those with fewer GPUs. `works` may be slow."""
    available = sum(gpus.values())
    if available >= full.gpus and works(full):
        return full

    def drawbacks(topology: Topology) -> tuple[bool, bool, int, int]:
        # The operator knows the links between the GPUs, so what they avoided comes last.
        splits_stages = prefers_whole_stages and not has_whole_stages(gpus, topology)
        is_new_shape = topology.tp_size > full.tp_size or topology.stages > full.stages
        return splits_stages, is_new_shape, -topology.gpus, topology.stages

    counts = range(min_gpus, min(available, full.gpus - 1) + 1)
    smaller = [topology for count in counts for topology in topologies_of(count)]
    return next(filter(works, sorted(smaller, key=drawbacks)), None)


def topologies_of(gpus: int) -> list[Topology]:
    return [Topology(gpus // stages, stages) for stages in range(1, gpus + 1) if gpus % stages == 0]
