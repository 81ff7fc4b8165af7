"""The root of the ownership tree. It lives in the engine's replica, and replaces supervisors."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from actors.base import this_process
from actors.supervision.child import ActorDown, Child, guarded, spawn
from actors.supervision.fencing import fence
from actors.supervision.incidents import IncidentLog
from actors.supervision.placement import Placement, quarantine, reserve
from actors.supervision.view import View
from actors.supervision.waiting import abandon
from actors.supervisor import Supervisor
from contracts.errors import StartupError
from contracts.faults import Fault
from contracts.settings import Settings
from scheduling.recovery.backoff import backoff


class Owner:
    _placement: Placement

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
        self._quarantined: list[Any] = []  # actors that keep failing GPUs out of use

    async def start(self) -> None:
        """Returns once the engine serves."""
        self._placement = await reserve(self._settings, self._settings.placement_timeout)
        running = self._running = asyncio.create_task(self._run())
        serving = asyncio.create_task(self._serving.wait())
        await asyncio.wait([serving, running], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            serving.cancel()
            running.result()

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
        self._placement.release()
        # The scheduler holds no device, and Ray would report a kill of it as a crash.
        spared = {actor.pid for actor in self.view.actors if actor.role == "scheduler"}
        here = this_process().node_id
        holders = [p for p in self.view.processes if p.node_id == here and p.pid not in spared]
        await asyncio.gather(*map(fence, holders))

    async def _run(self) -> None:
        losses = 0  # since the engine last served
        while True:
            handle = spawn(Supervisor, self._settings, self._placement, self.view)
            self._supervisor = supervisor = Child("supervisor", handle)
            self._serving.clear()
            try:
                failing_gpu = await guarded(self._follow(supervisor), [supervisor])
            except ActorDown as down:
                if not self.view.epoch:
                    raise StartupError(f"{down.fault.cause}\n{down.fault.detail}".strip()) from None
                await self._remove(supervisor, down.fault)
                losses = 0 if self._serving.is_set() else losses + 1
                await asyncio.sleep(backoff(losses))
            else:
                await self._remove(supervisor, None)
                await self._move_off(*failing_gpu)

    async def _follow(self, supervisor: Child) -> tuple[str, str]:
        """Keep the view current. Returns only to name a GPU that is worth moving away from."""
        unsent = list(self._model_parts)
        while True:
            while unsent and unsent[0].done():
                await supervisor.call("provide", unsent.pop(0).result())
            view = await supervisor.call("watch", self.view.version)
            if view is None:
                continue
            self._set_view(view)
            supervisor.heartbeat_timeout = self._settings.heartbeat_timeout
            if view.phase == "serving":
                self._serving.set()
            if view.failing_gpu and ray.available_resources().get("GPU", 0) >= 1:
                return view.failing_gpu

    async def _remove(self, supervisor: Child, fault: Fault | None) -> None:
        """Its children go with it. `fault` is None if the engine is moving to other GPUs."""
        incident_log = IncidentLog(self.view.incidents)
        if fault:
            incident_log.record(fault, "rebuilding the whole engine")
        reason = fault.cause if fault else self.view.reason
        rebuilding = replace(
            self.view,
            phase="rebuilding",
            reason=reason,
            needs_operator=False,
            scheduler=None,
            actors=[],
            incidents=incident_log.incidents,
        )
        self._set_view(rebuilding)
        if supervisor.process:
            with contextlib.suppress(TimeoutError):
                await fence(supervisor.process)
        supervisor.kill()

    async def _move_off(self, node_id: str, label: str) -> None:
        self._placement.release()
        self._quarantined.append(await quarantine(node_id, label))
        while True:
            try:
                self._placement = await reserve(self._settings)
                return
            except StartupError:
                # Someone else took the free GPU, and a bad one is better than none.
                self._quarantined.clear()
                await asyncio.sleep(backoff(2))

    def _set_view(self, view: View) -> None:
        self.view = view
        self._on_view(view)
