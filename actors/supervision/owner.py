"""The root of the ownership tree. It lives in the engine's replica, and replaces supervisors."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from actors.base import this_process
from actors.supervision.allotment import Allotment
from actors.supervision.child import ActorDown, Child, guarded, spawn
from actors.supervision.fencing import fence
from actors.supervision.incidents import IncidentLog
from actors.supervision.view import View
from actors.supervision.waiting import abandon
from actors.supervisor import Supervisor
from contracts.cache_kinds import Capacity
from contracts.errors import StartupError
from contracts.faults import Fault, FaultKind
from contracts.settings import Settings
from contracts.shard import Topology
from contracts.steps import StepCost
from scheduling.recovery.backoff import backoff
from scheduling.recovery.resizing import Move


class Owner:
    def __init__(
        self,
        settings: Settings,
        model_parts: list[asyncio.Future[Any]],
        on_view: Callable[[View], None],
    ) -> None:
        """Each supervisor gets `model_parts`, the spec and the vocabulary, once they are read."""
        self._settings = settings
        self._model_parts = model_parts
        self._on_view = on_view
        self.view = View()
        self._supervisor: Child | None = None
        self._running: asyncio.Task[None] | None = None
        self._serving = asyncio.Event()  # set once the present supervisor has served
        self._allotment = Allotment(settings, model_parts[0])
        self._measured: dict[Topology, tuple[Capacity, StepCost]] = {}  # those that it has left

    async def start(self) -> None:
        """Returns once the engine serves."""
        await self._allotment.reserve()
        self._note_topology(before=self._settings.topology)
        running = self._running = asyncio.create_task(self._run())
        serving = asyncio.create_task(self._serving.wait())
        await asyncio.wait([serving, running], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            serving.cancel()
            running.result()
        await self._allotment.warn_of_unreachable_minimum(self.view)

    async def wait(self) -> None:
        """Raises the error that ends supervision, if one ever does."""
        if self._running:
            await self._running

    async def stop(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        abandon(running)
        if self._supervisor:
            self._supervisor.kill()
        self._allotment.placement.release()
        # The scheduler holds no device, and Ray would report a kill of it as a crash.
        spared = {actor.pid for actor in self.view.actors if actor.role == "scheduler"}
        here = this_process().node_id
        holders = [p for p in self.view.processes if p.node_id == here and p.pid not in spared]
        await asyncio.gather(*map(fence, holders))

    async def _run(self) -> None:
        losses = 0  # since the engine last served
        while True:
            allotment = self._allotment
            handle = spawn(Supervisor, allotment.settings, allotment.placement, self.view)
            self._supervisor = supervisor = Child("supervisor", handle)
            self._serving.clear()
            try:
                move = await guarded(self._follow(supervisor), [supervisor])
            except ActorDown as down:
                if not self.view.epoch:
                    raise StartupError(f"{down.fault.cause}\n{down.fault.detail}".strip()) from None
                self._record(down.fault, "rebuilding the whole engine")
                await self._remove(supervisor, down.fault.cause)
                losses = 0 if self._serving.is_set() else losses + 1
                await asyncio.sleep(backoff(losses))
            else:
                await self._move(supervisor, move)

    async def _follow(self, supervisor: Child) -> Move:
        """Keep the view current. Returns only when the engine should move to other GPUs."""
        unsent = list(self._model_parts)
        while True:
            while unsent and unsent[0].done():
                await supervisor.call("provide", unsent.pop(0).result())
            if view := await supervisor.call("watch", self.view.version):
                self._set_view(view)
                supervisor.heartbeat_timeout = self._settings.heartbeat_timeout
                if view.phase == "serving":
                    self._serving.set()
            if move := await self._allotment.next_move(self.view):
                return move

    async def _remove(self, supervisor: Child, reason: str) -> None:
        """Its children go with it."""
        rebuilding = replace(
            self.view,
            phase="rebuilding",
            reason=reason,
            needs_operator=False,
            scheduler=None,
            actors=[],
            failing_gpu=None,
        )
        self._set_view(rebuilding)
        if supervisor.process:
            with contextlib.suppress(TimeoutError):
                await fence(supervisor.process)
        supervisor.kill()

    async def _move(self, supervisor: Child, move: Move) -> None:
        """Rebuild the whole engine on other GPUs. The ingresses then resubmit their requests."""
        view, before = self.view, self._allotment.topology
        if view.capacity and view.cost and not view.must_measure:
            self._measured[before] = view.capacity, view.cost
        await self._remove(supervisor, view.reason or f"it is growing to {move.topology}")
        await self._allotment.make(move, view.failing_gpu)
        self._note_topology(before)

    def _note_topology(self, before: Topology) -> None:
        topology, full = self._allotment.topology, self._settings.topology
        if topology == before:
            return
        if topology.gpus > before.gpus:
            cause, action = "GPUs have come back", f"growing from {before} to {topology}"
        else:
            cause = f"{before} can't run on the GPUs that are there"
            action = f"going on as {topology}, with {topology.gpus} of {full.gpus} GPUs"
        self._record(Fault(FaultKind.OUTSIDE, cause), action, pauses=self.view.epoch > 0)
        capacity, cost = self._measured.get(topology, (self.view.capacity, self.view.cost))
        moved = replace(
            self.view,
            shrunk_to=None if topology == full else topology,
            capacity=capacity,
            cost=cost,
            must_measure=topology not in self._measured,
        )
        self._set_view(moved)

    def _record(self, fault: Fault, action: str, pauses: bool = True) -> None:
        """The next view to be published has it."""
        incident_log = IncidentLog(self.view.incidents)
        incident_log.record(fault, action, pauses)
        self.view = replace(self.view, incidents=incident_log.incidents)

    def _set_view(self, view: View) -> None:
        self.view = view
        self._on_view(view)
