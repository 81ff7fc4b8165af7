"""The truth about running requests, and the loop that feeds them to the active group."""

import asyncio
import contextlib
import gc
import time
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ray.exceptions import RayError

from actors.adapter_loader import AdapterLoader
from actors.base import Actor
from actors.group_call import GroupCall
from actors.outboxes import Outboxes
from contracts.cache_kinds import Capacity
from contracts.faults import Fault, FaultKind
from contracts.monitoring import Load
from contracts.requests import Adapter, Collected, Submission
from contracts.settings import Settings
from contracts.steps import StepCost
from kv.blocks import BlockPool
from scheduling.lookahead import has_room
from scheduling.planner import Planner
from scheduling.recovery.blame import CANARY, BackendStatus, Verdict
from scheduling.runs import CallCost
from scheduling.timing import StepClock


class Scheduler(Actor):
    _planner: Planner
    _adapter_loader: AdapterLoader
    _driving: asyncio.Task[Fault]

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._workers: list[Any] = []
        self._calls: deque[GroupCall] = deque()  # one for each of the planner's steps in flight
        self._call_cost = CallCost(settings.ranks)
        self._steps = 0
        self._step_sizes: list[int] = []  # the tokens of each step since an ingress last asked
        self._reported_preemptions = 0
        self._compiling: dict[int, asyncio.Task[None]] = {}  # by the id of the request that waits
        self._unblocking: asyncio.Task[None] | None = None
        self._work_arrived = asyncio.Event()
        self._outboxes = Outboxes()
        self._settled = asyncio.Event()
        self._resumed_at: float | None = None
        self._standby_is_warming = False

    async def configure(self, capacity: Capacity, cost: StepCost) -> None:
        pool = BlockPool(capacity.blocks, capacity.host_blocks)
        clock = StepClock(cost, self._settings.step_floor)
        self._planner = Planner(self._settings, pool, clock, capacity.groups)
        self._adapter_loader = AdapterLoader(self._planner.queues.adapters, self._on_adapter_load)
        gc.freeze()

    # For the ingresses.

    async def submit(
        self,
        batch: int,
        submissions: list[Submission],
        cancellations: list[int],
        ingress: str = "",
        prefixes: Sequence[array] = (),
    ) -> None:
        """An ingress's batches count up from 1. One that comes a second time is ignored.

        `prefixes` are the new prompts' routing keys, which are passed on to the other ingresses.
        """
        if ingress in self._outboxes.dropped:
            return
        outbox = self._outboxes[ingress]
        if batch <= outbox.last_batch:
            return
        outbox.last_batch = batch
        self._outboxes.open(outbox, submissions, prefixes)
        for submission in submissions:
            if submission.sampling.grammar:
                adding = asyncio.create_task(self._add_once_compiled(submission))
                self._compiling[submission.id] = adding
            else:
                self._planner.queues.add(submission, time.monotonic())
        await self._cancel(cancellations)

    async def collect(self, received: int, wait: bool = True, ingress: str = "") -> Collected:
        """Wait for progress. It is kept until a later call says that it was `received`."""
        if ingress in self._outboxes.dropped:
            raise ValueError(f"The ingress {ingress} has been taken for dead.")
        outbox = self._outboxes[ingress]
        outbox.acknowledge(received)
        if wait:
            await outbox.wait()
        outbox.filled.clear()
        sizes, self._step_sizes = self._step_sizes, []
        preemptions = self._planner.queues.preemptions - self._reported_preemptions
        self._reported_preemptions += preemptions
        prefixes = list(outbox.prefixes)
        outbox.prefixes.clear()
        return Collected(
            outbox.delivered + len(outbox.progress),
            list(zip(*outbox.progress, strict=True)),
            preemptions,
            sizes,
            self._outboxes.open_elsewhere(outbox),
            prefixes,
            self._planner.drafting.take_counts() if self._planner.drafting else None,
        )

    async def drop(self, ingress: str) -> None:
        """Cancel the requests of an ingress that has gone."""
        await self._cancel(self._outboxes.drop(ingress))

    async def _cancel(self, ids: list[int]) -> None:
        for request_id in ids:
            if compiling := self._compiling.pop(request_id, None):
                compiling.cancel()
            self._outboxes.close(request_id)
            self._outboxes.send(self._planner.cancel(request_id))
            # Each choice of a very long prompt takes milliseconds to release, so steps go between.
            await asyncio.sleep(0)
        self._work_arrived.set()

    async def load(self) -> Load:
        queues = self._planner.queues
        waiting = len(queues.waiting) + len(self._compiling)
        prefills = tuple(
            (prompt.computed, len(prompt.request.tokens)) for prompt in self._planner.long_prompts()
        )
        running = len(queues.running) - (CANARY.id in queues.running)
        return Load(running, waiting, queues.pool.used, self._steps, prefills)

    # For the supervisor.

    async def halt(self) -> None:
        """Stop driving the group."""
        if self._workers:
            self._workers = []
            self._driving.cancel()
        if self._unblocking:
            self._unblocking.cancel()
        self._calls.clear()

    async def sealed_blocks(self) -> array:
        """Those that the next group must verify."""
        return array("i", set(self._planner.queues.sealed_blocks()))

    async def judge(self, fault: FaultKind, backend: BackendStatus) -> Verdict:
        await self.halt()
        verdict, ended = self._planner.judge(fault, time.monotonic(), backend)
        self._outboxes.send(ended)
        return verdict

    async def resume(
        self, epoch: int, workers: list[Any], kv_intact: bool, kv_managers: Sequence[Any] = ()
    ) -> None:
        """Go on with a new group."""
        await self.halt()
        self._adapter_loader.managers = kv_managers
        self._outboxes.send(self._planner.resume(epoch, kv_intact))
        self._workers, self._resumed_at = workers, None
        self._standby_is_warming = self._settings.standby  # until the supervisor says otherwise
        self._settled.clear()
        self._driving = asyncio.create_task(self._drive())

    async def set_standby_warming(self, is_warming: bool) -> None:
        self._standby_is_warming = is_warming

    async def await_settled(self) -> float:
        """Returns once the group has shown that it works, with the seconds since it first did."""
        await self._settled.wait()
        return time.monotonic() - (self._resumed_at or time.monotonic())

    async def await_fault(self) -> Fault:
        """An error in the loop itself surfaces here, and gets this scheduler replaced."""
        return await asyncio.shield(self._driving)

    # Grammars are compiled by the sampling rank beside its steps, so that no step waits for one.

    async def _add_once_compiled(self, submission: Submission) -> None:
        arrived = time.monotonic()
        await self._compile_grammars(_ids_by_grammar([submission]))
        del self._compiling[submission.id]
        self._planner.queues.add(submission, arrived)
        self._work_arrived.set()

    async def _unblock_once_compiled(self, ids_by_grammar: dict[str, list[int]]) -> None:
        """One grammar at a time, so that the head of the queue doesn't wait for its tail."""
        for text, ids in ids_by_grammar.items():
            await self._compile_grammars([text])
            self._planner.queues.blocked.difference_update(ids)
            self._work_arrived.set()

    async def _compile_grammars(self, texts: Collection[str]) -> None:
        if texts and self._workers:
            sampler = self._workers[-self._settings.tensor_parallel_size]
            with contextlib.suppress(RayError):  # If it is gone, a step will find that out.
                await sampler.compile_grammars.remote(set(texts))

    async def _recompile_grammars(self) -> None:
        """A new group has compiled none. Only those of running requests hold up its first step."""
        queues = self._planner.queues
        queued = _ids_by_grammar(request.submission for request in queues.waiting.values())
        queues.blocked = {request_id for ids in queued.values() for request_id in ids}
        in_use = _ids_by_grammar(running.request.submission for running in queues.running.values())
        await self._compile_grammars(in_use)
        self._unblocking = asyncio.create_task(self._unblock_once_compiled(queued))

    # The loop: plan, run, commit.

    async def _drive(self) -> Fault:
        await self._recompile_grammars()
        while True:
            self._dispatch()
            self._adapter_loader.start_loads()
            if self._calls:
                outcome = await self._calls[0].outcome(self._oldest_deadline())
                if isinstance(outcome, Fault):
                    return outcome
                plan = self._calls.popleft().plan
                self._step_sizes += [plan.rows] * plan.steps
                self._steps += plan.steps
                self._outboxes.send(self._planner.commit(outcome))
                self._note_progress()
            else:
                self._note_progress()
                self._work_arrived.clear()
                await self._work_arrived.wait()

    def _on_adapter_load(self, adapter: Adapter, succeeded: bool) -> None:
        if not succeeded:
            self._outboxes.send(self._planner.fail_waiting_for(adapter))
        self._work_arrived.set()

    def _note_progress(self) -> None:
        """A step has committed, or there is none to run."""
        self._resumed_at = self._resumed_at or time.monotonic()
        if not self._planner.isolating:
            self._settled.set()

    def _dispatch(self) -> None:
        stages, run_seconds = self._settings.pipeline_parallel_size, self._call_cost.run_seconds
        while has_room(self._planner.in_flight, stages, run_seconds):
            step = self._planner.plan(time.monotonic(), run_seconds)
            if step is None:
                return
            began = time.monotonic()
            call = GroupCall(step.plan, self._workers, self._settings.tensor_parallel_size)
            self._call_cost.observe(time.monotonic() - began)
            self._calls.append(call)

    def _oldest_deadline(self) -> float:
        predicted = self._planner.in_flight[0].seconds * self._settings.pipeline_parallel_size
        grace = self._settings.standby_grace if self._standby_is_warming else 0.0
        return self._planner.clock.deadline(predicted, self._planner.policy.misses) + grace


def _ids_by_grammar(submissions: Iterable[Submission]) -> dict[str, list[int]]:
    ids: dict[str, list[int]] = {}
    for submission in submissions:
        if grammar := submission.sampling.grammar:
            ids.setdefault(grammar.text, []).append(submission.id)
    return ids
