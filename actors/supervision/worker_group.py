"""One worker for each rank. Ranks wait on each other, so the group is the unit of failure."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable
from typing import Any

from actors.base import log
from actors.supervision.child import ActorDown, Child, call_all, guarded, spawn
from actors.supervision.device_memory import DeviceMemory
from actors.supervision.waiting import abandon, ignore_error, within
from actors.worker import Worker
from contracts.faults import Fault, FaultKind, FenceReport
from contracts.monitoring import ActorStatus
from contracts.steps import StepCost
from execution.memory.footprint import Footprint
from scheduling.recovery.diagnosis import diagnose

# Heartbeats go on while a worker waits for a wedged GPU, or for a peer that never joins. So its
# calls need deadlines too.
_VERIFY_SECONDS = 120.0
_START_SECONDS = 1800.0  # well past any compilation
_SHORTEST_HEARTBEAT_TIMEOUT = 3.0


class WorkerGroup:
    """Its processes start at once, and import torch while the memory is made ready.

    They then attach (map the weights and load kernels) and warm up (map the pool and capture CUDA
    graphs). Both run as tasks of their own, which go on if the supervisor stops waiting for them.
    """

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        placement = memory.placement
        self.workers = [
            Child("standby", spawn(Worker, **placement.options(rank, owner=False)), rank)
            for rank in range(placement.ranks)
        ]
        self.graphs = 0
        self.is_warm = False
        self._backends: list[list[str]] = []  # those in use, by rank
        self._attaching: asyncio.Task[None] | None = None
        self._warming: asyncio.Task[None] | None = None

    def describe(self) -> list[ActorStatus]:
        return self._memory.describe(self.workers, self._backends)

    def promote(self) -> None:
        for worker in self.workers:
            worker.role = "worker"

    def start_attaching(self) -> asyncio.Task[None]:
        if self._attaching is None:
            self._attaching = asyncio.create_task(self._attach())
        return self._attaching

    def start_warming(self) -> asyncio.Task[None]:
        if self._warming is None:
            self._warming = asyncio.create_task(self._warm_up())
            ignore_error(self._warming)
        return self._warming

    async def until_warm(self) -> None:
        await asyncio.shield(self.start_warming())

    async def measure(self) -> tuple[list[Footprint], StepCost]:
        free_bytes = self._memory.free_bytes
        results = await self._on_each(lambda worker, rank: worker.call("measure", free_bytes[rank]))
        footprints, costs = zip(*results, strict=True)
        return list(footprints), costs[0]

    async def verify(self, sealed_blocks: array) -> tuple[list[int], bool]:
        """The ranks whose weights are damaged, and whether all KV is intact."""

        def verify_one(worker: Child, rank: int) -> Awaitable[tuple[bool, bool]]:
            return worker.call("verify", self._memory.checksums[rank], sealed_blocks)

        checks = await self._on_each(verify_one, _VERIFY_SECONDS)
        damaged = [rank for rank, (weights_intact, _) in enumerate(checks) if not weights_intact]
        intact = [kv_intact for _, kv_intact in checks]
        if self._memory.ranks[0].settings.enable_lora:  # KV from a damaged adapter is no good.
            intact += await call_all(self._memory.managers, "verify_adapters")
        return damaged, all(intact)

    async def fence(self, fault: Fault) -> Fault:
        """Kill every worker and see it exit. Returns `fault`, or its real cause."""
        is_hang = fault.kind is FaultKind.DEADLINE

        async def fence_one(worker: Child, manager: Child) -> FenceReport:
            if worker.process is None:  # It never got as far as mapping anything.
                return FenceReport("running", "")
            return await manager.call("fence", worker.process, is_hang)

        self._stop_starting()
        try:
            reports = await asyncio.gather(*map(fence_one, self.workers, self._memory.managers))
        finally:
            self.kill()
        return diagnose(fault, [worker.name for worker in self.workers], reports)

    def kill(self) -> None:
        self._stop_starting()
        for worker in self.workers:
            worker.kill()

    def _stop_starting(self) -> None:
        for task in (self._attaching, self._warming):
            if task:
                abandon(task)

    async def _attach(self) -> None:
        memory = self._memory
        rendezvous = None
        if len(self.workers) > 1:
            rendezvous = await guarded(self.workers[0].call("open_rendezvous"), self.workers)

        async def attach_one(worker: Child, rank: int) -> list[str]:
            dump_path = await worker.call("stack_dump_path")
            await memory.managers[rank].call("hold_stack_dump", await worker.identity(), dump_path)
            return await worker.call(
                "attach",
                memory.ranks[rank],
                memory.weights[rank],
                memory.backends.candidates[rank],
                memory.ranks_on_node(rank),
                rendezvous,
            )

        self._backends = await self._on_each(attach_one)
        for rank, in_use in enumerate(self._backends):
            memory.backends.started_with(rank, in_use)
        await self._log_all_reduce()

    async def _log_all_reduce(self) -> None:
        """Each group chooses anew, but only a change is worth another line."""
        by_rank = await self._on_each(lambda worker, rank: worker.call("all_reduce"))
        by_stage = by_rank[:: self._memory.ranks[0].settings.tensor_parallel_size]
        if len(set(by_stage)) == 1:
            choice = by_stage[0]
        else:
            choice = "; ".join(f"in stage {stage}, {each}" for stage, each in enumerate(by_stage))
        if choice != self._memory.all_reduce:
            self._memory.all_reduce = choice
            log.info(f"All-reduce: {choice}.")

    async def _warm_up(self) -> None:
        await self.start_attaching()
        memory = self._memory
        vocabulary = await asyncio.shield(memory.vocabulary)
        graph_counts = await self._on_each(
            lambda worker, rank: worker.call("warm_up", memory.pools[rank], vocabulary)
        )
        self.graphs = min(graph_counts)
        step_timeout = memory.ranks[0].settings.step_floor
        for worker in self.workers:
            worker.heartbeat_timeout = max(_SHORTEST_HEARTBEAT_TIMEOUT, step_timeout)
        self.is_warm = True

    async def _on_each(
        self, work: Callable[[Child, int], Awaitable[Any]], seconds: float = _START_SECONDS
    ) -> list[Any]:
        calls = asyncio.gather(*(work(worker, rank) for rank, worker in enumerate(self.workers)))
        try:
            if await guarded(within([calls], seconds), self.workers):
                return calls.result()
        finally:
            abandon(calls)
        cause = f"the new workers were not ready within {seconds:g} s"
        raise ActorDown(self.workers[0].role, None, Fault(FaultKind.DEADLINE, cause))
