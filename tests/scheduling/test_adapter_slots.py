"""Who gets an adapter slot when, and what the scheduler does when a load goes wrong."""

import asyncio
import random
from dataclasses import replace

from ray.exceptions import ActorDiedError, RayTaskError

from actors import adapter_loader
from contracts.requests import Adapter, Progress
from contracts.settings import Settings
from contracts.steps import StepCost, StepResult
from kv.blocks import BlockPool
from scheduling.planner import Planner
from scheduling.timing import StepClock
from tests.support.local_handle import LocalHandle, until
from tests.support.local_scheduler import TOKEN, EchoWorker, start_scheduler, submission

A, B, C = (Adapter(name, name.encode(), None) for name in "abc")


class Engine:
    """It checks in every step that each request's slot holds its adapter."""

    def __init__(self, blocks=100, **settings):
        clock = StepClock(StepCost(1e-3, 1e-6, 1e-12), 1.0)
        self.planner = Planner(Settings(model="none", **settings), BlockPool(blocks), clock)
        self.queues, self.held, self.loads, self.ended = self.planner.queues, {}, [], []

    def submit(self, number, count, adapter, **more):
        self.queues.add(replace(submission(number, count), adapter=adapter, **more))

    def step(self, may_load=True):
        if step := self.planner.plan(0):
            for running in step.requests:
                assert self.held.get(running.adapter_slot) is running.request.submission.adapter
            plan = step.plan
            result = StepResult(plan.epoch, plan.sequence, [TOKEN] * len(plan.sampled), 1e-3)
            self.ended += [each.id for each in self.planner.commit(result) if each.finish]
        if slot := self.queues.adapters.next_load():
            self.held[slot.number] = slot.adapter if may_load else "partly written"
            if may_load:
                self.loads.append(slot.adapter.name)
                self.queues.adapters.end_load(slot, succeeded=True)

    def run(self, steps):
        for _ in range(steps):
            self.step()


def test_a_busy_adapter_starves_no_other_and_the_base_never_waits():
    engine = Engine(max_loras=1)
    engine.submit(0, 10, A)
    engine.run(3)
    engine.submit(1, 2, B)
    engine.submit(2, 2, A)
    engine.submit(3, 2, None)
    engine.run(30)
    assert (engine.ended, engine.loads) == ([3, 0, 1, 2], ["a", "b", "a"])


def test_the_idle_adapter_that_was_used_longest_ago_gives_way():
    engine = Engine(max_loras=2)
    for number, adapter in enumerate([A, B, A, C, A]):
        engine.submit(number, 1, adapter)
        engine.run(3)
    assert (len(engine.ended), engine.loads) == (5, ["a", "b", "c"])


def test_an_urgent_request_takes_the_slot_from_less_urgent_ones_and_spares_the_rest():
    engine = Engine(max_loras=1, max_num_seqs=2)
    engine.submit(0, 20, A, priority=1)
    engine.submit(1, 20, None, priority=1)
    engine.run(3)
    engine.submit(2, 2, B)
    engine.run(40)
    assert (engine.ended, engine.queues.preemptions) == ([2, 1, 0], 1)


def test_every_request_ends_on_its_own_adapter_through_preemptions_and_faults():
    for seed in range(8):
        rng, engine = random.Random(seed), Engine(blocks=8, max_loras=2, max_num_seqs=6)
        for number in range(40):
            adapter = rng.choice([A, B, C, None])
            engine.submit(number, rng.randint(1, 40), adapter, priority=rng.randrange(2))
            for _ in range(3):
                engine.step(may_load=rng.random() < 0.5)
            if rng.random() < 0.1:
                is_intact = rng.random() < 0.5
                engine.held = engine.held if is_intact else {}
                engine.planner.resume(number, is_intact)
        engine.run(1000)
        assert sorted(engine.ended) == list(range(40))


def test_a_lost_manager_costs_no_request_and_a_lost_copy_only_its_own(monkeypatch):
    monkeypatch.setattr(adapter_loader, "_RETRY_SECONDS", 0.001)
    lost_copy = replace(A, weights="of a dead ingress")

    class Manager:
        is_dead, calls = True, 0

        async def load_adapter(self, slot, adapter):
            self.calls += 1
            if self.is_dead:
                raise ActorDiedError()
            if adapter is lost_copy:
                raise RayTaskError("load_adapter", "", ValueError())

    async def scenario():
        scheduler, dead, new = await start_scheduler(), Manager(), Manager()
        await scheduler.resume(1, [LocalHandle(EchoWorker())], True, [LocalHandle(dead)])
        requests = [replace(submission(n, 1), adapter=a) for n, a in enumerate([lost_copy, A])]
        await scheduler.submit(1, requests, [])
        await until(lambda: dead.calls > 1)
        new.is_dead = False
        await scheduler.resume(2, [LocalHandle(EchoWorker())], False, [LocalHandle(new)])
        progress = []
        async with asyncio.timeout(20):
            while len(progress) < 2:
                columns = (await scheduler.collect(len(progress))).columns
                progress += map(Progress._make, zip(*columns, strict=True))
        assert [(each.id, each.finish) for each in progress] == [(0, "adapter"), (1, "length")]

    asyncio.run(scenario())
