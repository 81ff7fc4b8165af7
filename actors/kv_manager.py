"""The owner of one GPU's weights and KV pool. It runs no model, so it seldom dies."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from actors.base import Actor, import_large, off_loop, this_process
from actors.supervision.fencing import fence
from contracts.cache_kinds import Capacity
from contracts.faults import FenceReport
from contracts.hardware import Device, Pools, RegionHandle
from contracts.monitoring import Process
from contracts.requests import Adapter
from execution.rank_setup import RankSetup

if TYPE_CHECKING:
    from execution.memory.store import RankStore


class KVManager(Actor):
    _store: "RankStore"

    def __init__(self) -> None:
        super().__init__()
        self._stack_dumps: dict[Process, TextIO] = {}
        self._adapter_thread = ThreadPoolExecutor(1, "adapters")
        self._loading_adapter = asyncio.Lock()  # so that a lost scheduler's last load can't be late

    async def fence_predecessors(self, predecessors: list[Process]) -> None:
        """See an earlier engine's processes on this node exit, and so give their memory back."""
        node_id = this_process().node_id
        await asyncio.gather(*(fence(old) for old in predecessors if old.node_id == node_id))

    async def open(self, kind: str) -> Device:
        def describe() -> Device:
            # The replica is still reading the model's files, so this import costs no time now.
            import_large("execution.memory.store")
            from execution.startup.devices import describe_device

            return describe_device(kind)

        return await off_loop(describe)

    async def allocate_weights(self, setup: RankSetup) -> tuple[RegionHandle, int]:
        """Returns the device's free memory too."""

        def allocate() -> tuple[RegionHandle, int]:
            from execution.memory.store import RankStore

            self._store = RankStore(setup)
            return self._store.weights.handle, self._store.free_bytes()

        return await off_loop(allocate)

    async def load_weights(self) -> int:
        """Returns the weights' checksum."""
        return await off_loop(self._store.load_weights)

    async def allocate_pools(self, capacity: Capacity, ranks_on_node: int) -> Pools:
        return await off_loop(lambda: self._store.allocate_pools(capacity, ranks_on_node))

    async def load_adapter(self, slot: int, adapter: Adapter) -> None:
        store, thread = self._store.adapters, self._adapter_thread
        assert store
        async with self._loading_adapter:
            if not store.has_image(adapter.digest):
                weights = await adapter.weights
                await off_loop(lambda: store.add_image(adapter.digest, weights), thread)
            await off_loop(lambda: store.fill(slot, adapter.digest), thread)

    async def verify_adapters(self) -> bool:
        assert self._store.adapters
        return await off_loop(self._store.adapters.verify, self._adapter_thread)

    async def hold_stack_dump(self, worker: Process, path: str) -> None:
        """Hold open the file that `worker` dumps its stacks to, so that it outlives the worker."""
        try:
            self._stack_dumps[worker] = Path(path).open(errors="replace")  # noqa: SIM115
        except OSError:
            return  # It is dead already, which its parent is about to learn.

    async def fence(self, worker: Process, dump_stacks: bool) -> FenceReport:
        """Kill a worker and see it exit. With `dump_stacks`, it first writes where it is."""
        file = self._stack_dumps.pop(worker, None)
        if file is None:
            return FenceReport(await fence(worker), "")
        with file:
            state = await fence(worker, dump_stacks)
            return FenceReport(state, file.read())
