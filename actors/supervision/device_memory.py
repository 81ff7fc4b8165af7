"""The KV managers as the supervisor holds them, with handles to what they own."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from actors.base import log
from actors.kv_manager import KVManager
from actors.supervision.child import ActorDown, Child, call_all, spawn
from actors.supervision.placement import Placement
from actors.supervision.view import WeightChecksums
from contracts.cache_kinds import Capacity
from contracts.errors import StartupError, WeightsChangedError
from contracts.faults import Fault, FaultKind
from contracts.hardware import GIB, Pools, RegionHandle
from contracts.monitoring import ActorStatus, Process
from contracts.requests import Vocabulary
from contracts.settings import Settings
from execution.rank_setup import RankSetup
from execution.startup.assignment import plan_ranks
from kv.layout import reserved_state_blocks, tokens_held
from modeling.spec import ModelSpec
from scheduling.recovery.backend_fallback import BackendFallback


class DeviceMemory:
    """Each list has an entry for each rank."""

    def __init__(self, placement: Placement, vocabulary: asyncio.Future[Vocabulary]) -> None:
        self.placement = placement
        self.vocabulary = vocabulary
        self.managers = [
            Child("kv_manager", spawn(KVManager, **placement.options(rank, owner=True)), rank)
            for rank in range(placement.ranks)
        ]
        self.ranks: list[RankSetup] = []
        self.backends = BackendFallback([])
        self.weights: list[RegionHandle] = []
        self.checksums: list[int] = []
        self.free_bytes: list[int] = []  # with the weights allocated, and no worker yet
        self.pools: list[Pools] = []
        self.all_reduce: str | None = None  # what the log last said of it
        self.failed_rank: int | None = None  # whose device wouldn't open or allocate
        self._gpus: list[str | None] = [None] * placement.ranks

    async def fence(self, predecessors: list[Process]) -> None:
        """Call this first: the devices' memory isn't free until its earlier holders have exited."""
        self._gpus = await call_all(self.managers, "gpu")
        await call_all(self.managers, "fence_predecessors", predecessors)

    async def open(self, settings: Settings, model: Awaitable[ModelSpec]) -> None:
        """Plan the ranks and allocate their weights, which workers can map before they load."""
        devices = await self._on_devices("open", lambda rank: (settings.device,))
        self.ranks = plan_ranks(settings, await model, devices)
        self.backends = BackendFallback([rank.backends for rank in self.ranks])
        for rank in self.ranks:
            backends = " and ".join(dict.fromkeys(rank.planned_backends.values()))
            log.info(
                f"Rank {rank.shard.rank} on {rank.device.label} ({rank.device.name}): loading "
                f"{rank.weight_bytes / GIB:.2f} GiB of {rank.weight_kind} weights; "
                f"{backends or 'no'} attention."
            )
        allocated = await self._on_devices("allocate_weights", lambda rank: (self.ranks[rank],))
        self.weights = [handle for handle, _ in allocated]
        self.free_bytes = [free_bytes for _, free_bytes in allocated]

    async def load_weights(self, earlier: WeightChecksums) -> WeightChecksums:
        """Refuses weights that differ from an earlier load's. Returns all checksums so far."""
        started = time.monotonic()
        self.checksums = await call_all(self.managers, "load_weights")
        log.info(f"Loaded the weights in {time.monotonic() - started:.1f} s.")
        settings = self.ranks[0].settings
        if settings.load_format == "dummy":  # Random weights differ between kinds of GPU.
            return earlier
        loaded = {
            (setup.shard, setup.dtype): checksum
            for setup, checksum in zip(self.ranks, self.checksums, strict=True)
        }
        if any(earlier.get(part, checksum) != checksum for part, checksum in loaded.items()):
            raise WeightsChangedError(
                f"the weights of {settings.model} have changed since this engine started. Put the "
                "original files back, or restart the server to serve the new ones"
            )
        if earlier and not loaded.keys() <= earlier.keys():
            log.warning(
                "These GPUs hold the weights in other shards or another dtype than the earlier "
                "ones, so their checksums can't show whether the model's files have changed."
            )
        return earlier | loaded

    async def reload_weights(self, rank: int) -> None:
        if await self.managers[rank].call("load_weights") != self.checksums[rank]:
            # The files have changed, or the damage reaches the padding between tensors, which no
            # load writes. A rebuild loads into clean memory, and so tells the two apart.
            cause = f"the reloaded weights of rank {rank} still fail their checksum"
            raise ActorDown("kv_manager", rank, Fault(FaultKind.ERROR, cause))

    async def allocate_pools(self, capacity: Capacity) -> None:
        self.pools = await self._on_devices(
            "allocate_pools", lambda rank: (capacity, self.ranks_on_node(rank))
        )
        first = self.ranks[0]
        for manager in self.managers:
            manager.heartbeat_timeout = first.settings.heartbeat_timeout
        tokens = tokens_held(capacity.groups, capacity.blocks, first.settings.block_size)
        log.info(f"The KV pool holds {tokens:,} tokens in {capacity.blocks:,} blocks.")
        if reserved := reserved_state_blocks(capacity.groups):
            log.info(f"Each request takes {reserved:,} blocks for recurrent state and snapshots.")
        if on_host := tokens_held(capacity.groups, capacity.host_blocks, first.settings.block_size):
            log.info(f"The host tier holds {on_host:,} more.")
        if capacity.context < first.context:
            log.warning(f"The pool limits the context to {capacity.context:,} tokens.")

    def gpu_of(self, rank: int) -> tuple[str, str] | None:
        """Its node's id and its label, if the rank got as far as having a GPU."""
        process, label = self.managers[rank].process, self._gpus[rank]
        return (process.node_id, label) if process and label else None

    def ranks_on_node(self, rank: int) -> int:
        """How many ranks share this one's node, itself included."""
        nodes = [manager.process.node_id if manager.process else None for manager in self.managers]
        return nodes.count(nodes[rank])

    def describe(
        self, children: list[Child], backends: Sequence[list[str]] = ()
    ) -> list[ActorStatus]:
        """`children` are the managers, or one group's workers."""
        return [
            ActorStatus(
                child.role,
                child.process.pid,
                child.process.node,
                rank=setup.shard.rank,
                device=setup.device.label,
                attention=",".join(backends[setup.shard.rank]) or None if backends else None,
            )
            for child, setup in zip(children, self.ranks, strict=False)
            if child.process
        ]

    async def _on_devices(self, method: str, args: Callable[[int], tuple[Any, ...]]) -> list[Any]:
        """Call every manager with its own arguments, and note the rank whose device refuses."""

        async def call(rank: int) -> Any:
            try:
                return await self.managers[rank].call(method, *args(rank))
            except StartupError:
                self.failed_rank = rank
                raise

        return await asyncio.gather(*map(call, range(len(self.managers))))
