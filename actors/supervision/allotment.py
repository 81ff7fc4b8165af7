"""The GPUs that an engine has, and changing them. `Resizer` decides, and this carries it out."""

import asyncio
import functools
import time
from collections import Counter
from typing import Any

from actors.base import log
from actors.supervision.placement import Placement, free_by_node, quarantine, reserve, resource_of
from actors.supervision.view import View
from contracts.errors import StartupError
from contracts.hardware import Device
from contracts.settings import Settings
from contracts.shard import Topology
from execution.startup.assignment import can_run
from modeling.spec import ModelSpec
from scheduling.recovery.backoff import backoff
from scheduling.recovery.resizing import Move, Resizer, Situation
from scheduling.recovery.topologies import best_topology, has_whole_stages, topologies_of


class Allotment:
    placement: Placement
    _resizer: Resizer

    def __init__(self, settings: Settings, model: asyncio.Future[ModelSpec]) -> None:
        self._settings = settings
        self._model = model
        self.topology = settings.topology
        self._device: Device | None = None  # the largest so far, once one has been opened
        self._quarantined: list[Any] = []  # actors that keep failing GPUs out of use

    @property
    def settings(self) -> Settings:
        """For the engine's actors, which know only the topology that they run in."""
        return self._settings.on(self.topology)

    async def reserve(self) -> None:
        """The first start. It too may be on fewer GPUs, as when it succeeds a shrunk engine."""
        settings = self._settings
        try:
            self.placement = await reserve(settings, settings.placement_timeout)
        except StartupError:
            if not settings.min_gpus:
                raise
            await asyncio.shield(self._model)
            smaller = best_topology(self.topology, settings.min_gpus, self._free(), self._fits)
            if smaller is None:
                raise
            self.topology = smaller
            self.placement = await reserve(self.settings)
        is_whole = has_whole_stages(self.placement.reserved(), self.topology)
        self._resizer = Resizer(settings, functools.cache(self._fits), is_whole)

    async def warn_of_unreachable_minimum(self, view: View) -> None:
        self._device, least = view.device, self._settings.min_gpus

        def fewest() -> int:
            counts = range(least or self.topology.gpus, self.topology.gpus)
            fitting = (count for count in counts if any(map(self._fits, topologies_of(count))))
            return next(fitting, self.topology.gpus)

        if least and (needed := await asyncio.to_thread(fewest)) > least:
            log.warning(
                f"min_gpus is {least}, but with these settings the model needs {needed} of these "
                "GPUs, so the engine won't shrink below that. `stillup plan` shows why."
            )

    async def next_move(self, view: View) -> Move | None:
        """Call it at each new view, and every moment while that is not well."""
        if view.phase == "serving":
            self._resizer.note_serving()
        # A swap mustn't wait for this, and a first start that fails is simply over.
        if view.is_well or view.phase in ("starting", "swapping"):
            return None
        self._device = view.device
        return await asyncio.to_thread(self._review, view)

    async def make(self, move: Move, failing_gpu: tuple[str, str] | None) -> None:
        """The engine's actors must have been killed. It may end in another topology than asked."""
        self.topology = move.topology
        if move.keeps_reservation and (kept := self.placement.rearranged(move.topology)):
            self.placement = kept
            return
        self.placement.release()
        if failing_gpu:
            self._quarantined.append(await quarantine(*failing_gpu))
        while True:
            try:
                self.placement = await reserve(self.settings)
                return
            except StartupError:
                # Someone else took the free GPUs, and a bad one is better than none.
                self._quarantined.clear()
                await asyncio.sleep(backoff(2))
                best = await asyncio.to_thread(self._resizer.best, self._free(), time.monotonic())
                self.topology = best or self.topology

    def _review(self, view: View) -> Move | None:
        situation = Situation(
            self.topology,
            view.phase,
            self.placement.reserved(),
            self._free(),
            has_lost_node=self.placement.has_lost_node(),
            failing_node=view.failing_gpu[0] if view.failing_gpu else None,
            needs_operator=view.needs_operator,
        )
        return self._resizer.review(situation, time.monotonic())

    def _free(self) -> Counter[str]:
        return free_by_node(resource_of(self._settings))

    def _fits(self, topology: Topology) -> bool:
        return can_run(self._settings.on(topology), self._model.result(), self._device)
