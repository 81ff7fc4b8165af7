"""An actor as its parent holds it. Every way that it can fail becomes one exception."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.base import HEARTBEAT_SECONDS
from actors.supervision.waiting import abandon, within
from contracts.errors import StartupError
from contracts.faults import Fault, FaultKind
from contracts.monitoring import Process, Role

# A new process may be importing or compiling, which can hold Python's lock for a long time.
_STARTING_HEARTBEAT_TIMEOUT = 60.0

T = TypeVar("T")


class ActorDown(Exception):
    def __init__(self, role: Role, rank: int | None, fault: Fault) -> None:
        super().__init__(fault.cause)
        self.role = role
        self.rank = rank
        self.fault = fault


class Child:
    def __init__(self, role: Role, handle: Any, rank: int | None = None) -> None:
        self.role = role
        self.handle = handle
        self.rank = rank
        self.heartbeat_timeout = _STARTING_HEARTBEAT_TIMEOUT  # how late a heartbeat may be
        self.process: Process | None = None  # None until it has started
        self._identified = asyncio.Event()
        self.lost = asyncio.create_task(self._watch())  # finishes when it dies or freezes

    @property
    def name(self) -> str:
        role = self.role.replace("kv_", "KV ")
        return f"the {role}" if self.rank is None else f"{role} {self.rank}"

    async def identity(self) -> Process:
        await guarded(self._identified.wait(), [self])
        assert self.process
        return self.process

    async def call(self, method: str, *args: Any) -> Any:
        """Raises the actor's own `StartupError`, or `ActorDown` for any other failure."""
        try:
            return await getattr(self.handle, method).remote(*args)
        except RayTaskError as error:
            if isinstance(error.cause, StartupError):
                raise error.cause from None
            summary, _, detail = str(error.cause).partition("\n")
            fault = Fault(FaultKind.ERROR, f"{self.name} raised {summary}", detail or str(error))
        except RayError as error:
            detail = "Its node was lost." if "its node has died" in str(error) else ""
            fault = Fault(FaultKind.DEATH, f"{self.name} died", detail)
        raise ActorDown(self.role, self.rank, fault)

    def kill(self) -> None:
        """This doesn't wait for the process to exit. `fencing.fence` does."""
        self.lost.cancel()
        ray.kill(self.handle)

    async def _watch(self) -> ActorDown:
        try:
            # This has no timeout, since the actor may be waiting for a node to replace a lost one.
            self.process = await self.call("identify")
            self._identified.set()
            while True:
                await self._await_heartbeat()
        except ActorDown as down:
            return down

    async def _await_heartbeat(self) -> None:
        """Ray reports an actor's death, but never that it has frozen."""
        timeout = self.heartbeat_timeout
        beat = asyncio.ensure_future(self.call("heartbeat"))
        try:
            # No answer is due yet, and `within` would wake an idle process ten times meanwhile.
            await asyncio.wait([beat], timeout=HEARTBEAT_SECONDS)
            if not await within([beat], timeout):
                cause = f"{self.name} stopped answering"
                fault = Fault(FaultKind.DEADLINE, cause, unnoticed=HEARTBEAT_SECONDS + timeout)
                raise ActorDown(self.role, self.rank, fault)
            beat.result()
        finally:
            abandon(beat)


def spawn(cls: type, *args: Any, **options: Any) -> Any:
    """Start an actor that takes no CPU from Ray's count, on this node unless `options` place it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    # With task events, Ray's control store would keep a record of every step and heartbeat.
    defaults = {"num_cpus": 0, "scheduling_strategy": here, "enable_task_events": False}
    return ray.remote(cls).options(**defaults | options).remote(*args)


async def guarded(
    work: Awaitable[T], children: Iterable[Child], watchers: Iterable[asyncio.Task[Any]] = ()
) -> T:
    """Await `work`, unless one of `children` goes down or one of `watchers` raises first."""
    task = asyncio.ensure_future(work)
    losses = [*(child.lost for child in children), *watchers]
    try:
        await asyncio.wait([task, *losses], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        first_loss = next(loss for loss in losses if loss.done())
        raise first_loss.result()
    finally:
        abandon(task)


async def call_all(children: Iterable[Child], method: str, *args: Any) -> list[Any]:
    return await asyncio.gather(*(child.call(method, *args) for child in children))


def fault_of(error: ActorDown | StartupError) -> Fault:
    return error.fault if isinstance(error, ActorDown) else Fault(FaultKind.ERROR, str(error))
