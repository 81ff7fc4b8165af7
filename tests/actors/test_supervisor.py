"""The supervisor and a real scheduler, with stand-ins for the other actors and without Ray."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest
import ray
from ray.exceptions import RayActorError

from actors import supervisor
from actors.kv_manager import KVManager
from actors.scheduler import Scheduler
from actors.supervision import device_memory, worker_group
from actors.supervision.view import View
from contracts.cache_kinds import Capacity
from contracts.errors import StartupError
from contracts.faults import Fault, FaultKind, FenceReport
from contracts.monitoring import Process
from contracts.requests import Progress
from contracts.settings import Settings
from contracts.steps import StepCost
from scheduling.recovery import state_machine
from tests.support.local_handle import LocalHandle
from tests.support.local_scheduler import TOKEN, EchoWorker, submission

SETTINGS = Settings(model="none", device="cuda", step_timeout=20)
CAPACITY, COST = Capacity(1000, 1000), StepCost(1e-4, 1e-9, 1e-15)


class Shard(tuple):
    rank = 0


class StandIn(EchoWorker):
    """A KV manager or a worker. What goes wrong with it is set on its `Node`."""

    def __init__(self, node):
        super().__init__()
        self._node = node

    async def heartbeat(self):
        await asyncio.sleep(0.01)

    async def gpu(self):
        return "cuda:3"

    async def fence_predecessors(self, predecessors):
        self._node.fenced.append({process.pid for process in predecessors})

    async def open(self, kind):
        if not self._node.gpu_opens:
            raise StartupError("no CUDA device")

    async def allocate_weights(self, setup):
        return "a handle", 0

    async def load_weights(self):
        return self._node.weights_on_disk

    async def allocate_pools(self, *args):
        return "a handle"

    async def stack_dump_path(self):
        return "a path"

    async def hold_stack_dump(self, *args):
        pass

    async def fence(self, *args):
        return FenceReport("running", "")

    async def attach(self, setup, weights, backends, *args):
        self._backend = backends[0]
        return [self._backend]

    async def all_reduce(self):
        return "NCCL, since it is a test"

    async def warm_up(self, *args):
        return 0

    async def verify(self, *args):
        return not self._node.weights_damaged, True

    async def step(self, plans):
        if self._backend in self._node.faulting_backends:
            return Fault(FaultKind.ERROR, "worker 0 raised CUDA error", rank=0)
        return await super().step(plans)


class Node:
    def __init__(self):
        self.gpu_opens, self.faulting_backends = True, set()
        self.weights_on_disk, self.weights_damaged = 1234, False
        self.fenced, self.dead, self.pids = [], set(), {}
        self._next_pid = itertools.count(1)

    def spawn(self, kind, *args, **options):
        pid = self.pids[kind] = next(self._next_pid)
        actor = Scheduler(*args) if kind is Scheduler else StandIn(self)

        async def around(name, call):
            if pid in self.dead:
                raise RayActorError()
            return Process("node", "host", pid, 0) if name == "identify" else await call()

        actor.identify = None
        return LocalHandle(actor, around)

    async def supervise(self, **earlier):
        """Start a supervisor as the successor of one that has served, so nothing is measured."""
        placement = SimpleNamespace(ranks=1, options=lambda rank, owner: {})
        self.view = View(phase="rebuilding", epoch=1, capacity=CAPACITY, cost=COST, **earlier)
        self._supervisor = supervisor.Supervisor(SETTINGS, placement, self.view)
        self._supervisor._model.set_result(None)
        await self._supervisor.provide("a vocabulary")

    async def until(self, holds):
        async with asyncio.timeout(20):
            while not holds(self.view):
                self.view = await self._supervisor.watch(self.view.version) or self.view
        return self.view

    async def serving(self):
        return await self.until(lambda view: view.phase == "serving")


@pytest.fixture
def node(monkeypatch):
    node, device = Node(), SimpleNamespace(label="cuda:3", name="a GPU")
    rank = SimpleNamespace(settings=SETTINGS, shard=Shard(), dtype="float16", device=device)
    rank.weight_kind, rank.context = "float16", 1000
    rank.backends, rank.weight_bytes = ["triton", "torch"], 0
    rank.planned_backends = {"every layer": "triton"}
    for module in (supervisor, device_memory, worker_group):
        monkeypatch.setattr(module, "spawn", node.spawn)
    monkeypatch.setattr(device_memory, "plan_ranks", lambda *args: [rank])
    monkeypatch.setattr(supervisor, "this_process", lambda: Process("node", "host", 0, 0))
    monkeypatch.setattr(ray, "kill", lambda handle: None)
    monkeypatch.setattr(state_machine, "backoff", lambda failures: 0.001)
    return node


async def check_answers(scheduler, requests, tokens):
    progress = []
    async with asyncio.timeout(20):
        while len(progress) < requests * tokens:
            _, columns, *_ = await scheduler.collect.remote(len(progress))
            progress += map(Progress._make, zip(*columns, strict=True))
    assert {(entry.token, entry.finish) for entry in progress} == {(TOKEN, None), (TOKEN, "length")}


@pytest.mark.parametrize("requests", [1, 4])
def test_a_backend_that_faults_on_real_steps_gives_way_and_no_request_fails(node, requests):
    async def scenario():
        await node.supervise()
        scheduler = (await node.serving()).scheduler
        node.faulting_backends = {"triton"}
        await scheduler.submit.remote(1, [submission(number, 5) for number in range(requests)], [])
        await check_answers(scheduler, requests, 5)
        view = await node.until(lambda view: view.incidents and view.phase == "serving")
        assert len(view.incidents) == 4
        assert view.incidents[-1].action.endswith("moved rank 0 to torch attention")

    asyncio.run(scenario())


def test_a_gpu_that_faults_on_real_steps_is_named_and_no_request_fails(node):
    async def scenario():
        await node.supervise()
        scheduler = (await node.serving()).scheduler
        node.faulting_backends = {"triton", "torch"}
        await scheduler.submit.remote(1, [submission(number, 5) for number in range(20)], [])
        view = await node.until(lambda view: len(view.incidents) > 12 and view.phase == "failed")
        assert view.failing_gpu == ("node", "cuda:3") and "every step faults" in view.reason

        node.faulting_backends = set()
        assert (await node.serving()).failing_gpu is None
        await check_answers(scheduler, 20, 5)

    asyncio.run(scenario())


@pytest.mark.parametrize("loss", ["the KV manager", "the supervisor", "the weights in memory"])
def test_changed_weights_are_refused_after_the_loss_of(node, loss):
    async def scenario():
        await node.supervise()
        first = await node.serving()
        node.weights_on_disk += 1
        if loss == "the supervisor":
            await node.supervise(weight_checksums=first.weight_checksums)
        elif loss == "the KV manager":
            node.dead.add(node.pids[KVManager])
        else:
            node.weights_damaged = True
            node.dead.update(actor.pid for actor in first.actors if actor.role == "worker")
        view = await node.until(lambda view: view.needs_operator)
        assert view.phase == "failed" and "have changed" in view.reason and not view.failing_gpu
        assert view.epoch <= first.epoch

        node.weights_on_disk -= 1
        assert not (await node.serving()).needs_operator

    asyncio.run(scenario())


def test_rebuilds_that_keep_failing_fence_each_process_once_and_name_the_gpu(node):
    async def scenario():
        node.gpu_opens = False
        await node.supervise(processes=[Process("node", "host", 999, 0)])
        return await node.until(lambda view: len(view.incidents) >= 30)

    view = asyncio.run(scenario())
    assert view.phase == "failed" and view.failing_gpu == ("node", "cuda:3")
    # After the scheduler, each attempt starts a KV manager, a worker and a standby.
    assert node.fenced[:30] == [{999}] + [{pid, pid + 1, pid + 2} for pid in range(2, 89, 3)]
    assert len(view.processes) <= 7


def test_the_choice_of_all_reduce_is_logged_once_for_a_group_and_its_standby(node, monkeypatch):
    lines = []

    async def scenario():
        await node.supervise()
        await node.until(lambda view: "standby" in {actor.role for actor in view.actors})

    monkeypatch.setattr(worker_group, "log", SimpleNamespace(info=lines.append))
    asyncio.run(scenario())
    assert lines == ["All-reduce: NCCL, since it is a test."]
