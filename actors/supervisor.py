"""Starts and watches everything below the engine's replica, and rebuilds whatever fails.

`RecoveryStateMachine` decides what to do next. This actor does it, and reports how that ended.
"""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Any

from actors.base import HEARTBEAT_SECONDS, Actor, log, this_process
from actors.scheduler import Scheduler
from actors.supervision.child import ActorDown, Child, fault_of, guarded, spawn
from actors.supervision.device_memory import DeviceMemory
from actors.supervision.fencing import fence
from actors.supervision.incidents import IncidentLog
from actors.supervision.placement import Placement
from actors.supervision.standby import Standby
from actors.supervision.view import View
from actors.supervision.waiting import abandon
from actors.supervision.worker_group import WorkerGroup
from contracts.errors import StartupError, WeightsChangedError
from contracts.faults import Fault
from contracts.monitoring import ActorStatus, Incident, Process
from contracts.requests import Vocabulary
from contracts.settings import Settings
from execution.memory.capacity import plan_capacity
from modeling.spec import ModelSpec
from scheduling.recovery import actions, events
from scheduling.recovery.state_machine import RecoveryStateMachine, State


class Supervisor(Actor):
    _scheduler: Child
    _memory: DeviceMemory
    _standby: Standby
    _active: WorkerGroup
    _incident: Incident  # the one that the state machine recorded last

    def __init__(self, settings: Settings, placement: Placement, view: View) -> None:
        """`view` is the last that an earlier supervisor published, if there was one."""
        super().__init__()
        self._settings = settings
        self._placement = placement
        self._model: asyncio.Future[ModelSpec] = asyncio.Future()
        self._vocabulary: asyncio.Future[Vocabulary] = asyncio.Future()
        self._machine = RecoveryStateMachine(placement.ranks, view.phase)
        self._view = replace(view, scheduler=None, failing_gpu=None)
        self._view_changed = asyncio.Event()
        self._incidents = IncidentLog(view.incidents)
        self._running: asyncio.Task[None] | None = None
        # Processes that may still hold memory, until new KV managers have seen them exit.
        self._predecessors = view.processes
        # These run from a resumption on. Each ends only by raising `ActorDown`.
        self._watchers: list[asyncio.Task[Any]] = []

    # For the owner.

    async def provide(self, part: ModelSpec | Vocabulary) -> None:
        """These come late: reading them takes as long as starting the actors does."""
        if isinstance(part, ModelSpec):
            self._model.set_result(part)
        else:
            self._vocabulary.set_result(part)

    async def watch(self, version: int) -> View | None:
        """The view once it is newer than `version`, or None.

        None comes after a moment if the engine isn't well, so that the owner can look for GPUs.
        """
        if self._running is None:
            self._running = asyncio.create_task(self._run())
        if self._view.version == version:
            self._view_changed.clear()
            change = asyncio.create_task(self._view_changed.wait())
            await asyncio.wait(
                [change, self._running],
                timeout=None if self._view.is_well else HEARTBEAT_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
            change.cancel()
        if self._running.done():
            self._running.result()  # This raises the error that ended it.
        return self._view if self._view.version != version else None

    # The loop.

    async def _run(self) -> None:
        self._scheduler = Child("scheduler", spawn(Scheduler, self._settings))
        job: actions.Job = actions.Load()
        while not isinstance(job, actions.GiveUp):
            updates, job = self._machine.handle(await self._outcome_of(job))
            for update in updates:
                self._apply(update)
        raise StartupError(f"{job.fault.cause}\n{job.fault.detail}".strip())

    async def _outcome_of(self, job: actions.Job) -> events.Event:
        if isinstance(job, actions.Load):
            await asyncio.sleep(job.delay)
            self._start_actors()
        needed = list(self._memory.managers)
        if self._machine.state.needs_group:
            needed += [self._scheduler, *self._active.workers]
        try:
            return await guarded(self._do(job), needed, self._watchers)
        except WeightsChangedError as error:
            return events.WeightsChanged(fault_of(error))
        except StartupError as error:
            failure = events.Failed("worker", self._memory.failed_rank, fault_of(error))
        except ActorDown as down:
            failure = events.Failed(down.role, down.rank, down.fault)
        while self._watchers:
            abandon(self._watchers.pop())
        return failure

    async def _do(self, job: actions.Job) -> events.Event:
        match job:
            case actions.Load():
                return await self._load()
            case actions.WarmUp():
                return await self._warm_up()
            case actions.Verify():
                return await self._verify()
            case actions.Reload(ranks):
                await asyncio.gather(*map(self._memory.reload_weights, ranks))
                return events.Reloaded()
            case actions.Resume(kv_intact):
                return await self._resume(kv_intact)
            case actions.AwaitSettled():
                return await self._await_settled()
            case actions.AwaitFailure():
                return await asyncio.Future()  # It never finishes, so only its guard ends this.
            case actions.Fence(fault):
                return events.Fenced(await self._active.fence(fault))
            case actions.Judge(fault):
                return await guarded(self._judge(fault), [self._scheduler])
            case actions.ReplaceScheduler():
                return await self._replace_scheduler()
            case actions.Promote(delay):
                return await self._promote(delay)
        raise ValueError(f"{job} is not for the supervisor to do.")

    def _apply(self, update: actions.Update) -> None:
        match update:
            case actions.Announce(phase, reason, failing_rank, needs_operator):
                gpu = None if failing_rank is None else self._memory.gpu_of(failing_rank)
                self._publish(
                    phase=phase, reason=reason, failing_gpu=gpu, needs_operator=needs_operator
                )
            case actions.RecordIncident(fault, action):
                self._incident = self._incidents.record(fault, action)
            case actions.UpdateIncident(action):
                self._incident.action = action
                outcome = "Resumed" if self._machine.state is State.SETTLING else "Stopped"
                log.info(f"{outcome} in epoch {self._view.epoch}: {action}.")
            case actions.TearDown():
                self._tear_down()

    # The jobs.

    def _start_actors(self) -> None:
        """Their processes start side by side, since each takes seconds to import torch."""
        self._memory = DeviceMemory(self._placement, self._vocabulary)
        self._standby = Standby(self._memory, self._incidents, self._publish)
        self._active = self._standby.take()
        if self._settings.standby:
            self._standby.ensure_group()

    async def _load(self) -> events.Loaded:
        memory, groups = self._memory, self._groups()
        await memory.fence(self._predecessors)
        self._predecessors = []
        await memory.open(self._settings, asyncio.shield(self._model))
        for group in groups:
            group.start_attaching()  # Kernels compile while the weights load.
        checksums = await memory.load_weights(self._view.weight_checksums)
        self._publish(weight_checksums=checksums)
        capacity = self._view.capacity
        if capacity is None or self._view.must_measure:
            # With the standby in place too, the memory that it takes is measured, not guessed.
            await asyncio.gather(*(group.start_attaching() for group in groups))
            footprints, cost = await self._active.measure()
            capacity = plan_capacity(memory.ranks, footprints)
            device = max((rank.device for rank in memory.ranks), key=lambda d: d.total_bytes)
            self._publish(capacity=capacity, cost=cost, must_measure=False, device=device)
        await memory.allocate_pools(capacity)
        for group in groups:
            group.start_warming()
        return events.Loaded()

    async def _warm_up(self) -> events.WarmedUp:
        was_standby = self._active.is_warm
        await self._active.until_warm()
        if self._view.scheduler is None:
            await self._scheduler.call("configure", self._view.capacity, self._view.cost)
            self._scheduler.heartbeat_timeout = self._settings.heartbeat_timeout
        if self._active.graphs and self._view.phase != "swapping":
            log.info(f"Captured {self._active.graphs} CUDA graphs.")
        return events.WarmedUp(was_standby)

    async def _verify(self) -> events.Verified:
        sealed_blocks = await self._scheduler.call("sealed_blocks")
        damaged_ranks, kv_intact = await self._active.verify(sealed_blocks)
        return events.Verified(damaged_ranks, kv_intact)

    async def _resume(self, kv_intact: bool) -> events.Resumed:
        epoch, workers = self._view.epoch + 1, [worker.handle for worker in self._active.workers]
        managers = [manager.handle for manager in self._memory.managers]
        await self._scheduler.call("resume", epoch, workers, kv_intact, managers)
        self._publish(epoch=epoch, scheduler=self._scheduler.handle)
        self._watchers = [asyncio.create_task(self._watch_steps())]
        if self._settings.standby:
            set_warming = partial(self._scheduler.call, "set_standby_warming")
            self._watchers.append(asyncio.create_task(self._standby.maintain(set_warming)))
        return events.Resumed()

    async def _watch_steps(self) -> None:
        raise ActorDown("worker", None, await self._scheduler.call("await_fault"))

    async def _await_settled(self) -> events.Settled:
        self._incidents.end_pauses(await self._scheduler.call("await_settled"))
        self._memory.backends.confirm()
        return events.Settled()

    async def _judge(self, fault: Fault) -> events.Judged:
        if self._view.scheduler is None:  # It is new, and has had no request yet.
            return events.Judged([])
        backends = self._memory.backends
        backend = backends.note_fault(fault, time.monotonic())
        verdict = await self._scheduler.call("judge", fault.kind, backend)
        changes = backends.apply(verdict, fault, backend)
        if changes:
            await self._standby.discard()  # It has the old backend.
        return events.Judged(verdict.actions + changes, verdict.blames_gpu)

    async def _replace_scheduler(self) -> events.SchedulerReplaced:
        old = self._scheduler
        self._scheduler = Child("scheduler", spawn(Scheduler, self._settings))
        self._publish(scheduler=None)
        try:
            if old.process:
                await fence(old.process)
        finally:
            old.kill()
        return events.SchedulerReplaced()

    async def _promote(self, delay: float) -> events.Promoted:
        await asyncio.sleep(delay)
        self._active = self._standby.take()
        self._publish()
        return events.Promoted()

    def _tear_down(self) -> None:
        # While there are predecessors, these actors haven't opened a device, and so hold nothing.
        if not self._predecessors:
            self._predecessors = self._memory_holders()
        for group in self._groups():
            group.kill()
        for manager in self._memory.managers:
            manager.kill()

    # The view.

    def _publish(self, **changes: Any) -> None:
        view = replace(self._view, **changes)
        processes = {*self._predecessors, *self._memory_holders()}
        if self._scheduler.process:
            processes.add(self._scheduler.process)
        self._view = replace(
            view,
            version=view.version + 1,
            actors=self._describe_actors(view),
            incidents=self._incidents.incidents,
            processes=list(processes),
        )
        self._view_changed.set()

    def _describe_actors(self, view: View) -> list[ActorStatus]:
        me, scheduler = this_process(), self._scheduler.process
        actors = [ActorStatus("supervisor", me.pid, me.node)]
        if view.scheduler and scheduler:
            actors.append(ActorStatus("scheduler", scheduler.pid, scheduler.node))
        if view.phase not in ("serving", "swapping"):
            return actors
        actors += self._memory.describe(self._memory.managers)
        if view.phase == "serving":
            actors += self._active.describe()
        if self._standby.group and self._standby.group.is_warm:
            actors += self._standby.group.describe()
        return actors

    def _groups(self) -> list[WorkerGroup]:
        return [self._active, self._standby.group] if self._standby.group else [self._active]

    def _memory_holders(self) -> list[Process]:
        workers = [worker for group in self._groups() for worker in group.workers]
        return [child.process for child in self._memory.managers + workers if child.process]
