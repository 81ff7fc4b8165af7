"""An engine's owner on a cluster that loses and gains GPUs, with stand-ins for Ray and actors."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray

from actors.supervision import allotment, owner
from actors.supervision.placement import Placement
from contracts.cache_kinds import Capacity
from contracts.errors import StartupError
from contracts.settings import Settings
from contracts.shard import Topology
from scheduling.recovery import resizing
from scheduling.recovery.topologies import place_ranks
from tests.support.local_handle import LocalHandle, until


class StandInSupervisor:
    """Serves at once, with a pool that grows with its GPUs."""

    def __init__(self, settings, placement, view):
        self.settings, self.placement, self.view = settings, placement, view
        self.has_measured = view.capacity is None or view.must_measure
        if self.has_measured:
            self.publish(capacity=Capacity(settings.ranks, 100), cost="any", must_measure=False)
        self.publish(phase="serving", epoch=view.epoch + 1)

    def publish(self, **changes):
        self.view = replace(self.view, version=self.view.version + 1, **changes)

    async def watch(self, version):
        await asyncio.sleep(0.001)
        return self.view if self.view.version != version else None

    async def heartbeat(self):
        await asyncio.sleep(0.01)

    async def identify(self):
        pass

    async def provide(self, part):
        pass


class StandInCluster:
    """Each letter is a GPU on that node, and each rank has a bundle of its own."""

    def __init__(self):
        self.free, self.groups, self.supervisors, self.quarantined = Counter(), [], [], []

    async def reserve(self, settings, timeout=0):
        if self.free.total() < settings.ranks:
            raise StartupError("too few GPUs")
        self.groups.append(nodes := place_ranks(self.free, settings.topology))
        self.free -= Counter(nodes)
        return Placement(nodes, "GPU", list(range(len(nodes))))

    def table(self, nodes):
        return {"bundles_to_node_id": dict(enumerate(nodes)), "bundles": [{"GPU": 1}] * len(nodes)}

    def release(self, nodes):
        self.free += Counter(filter(None, nodes))

    async def quarantine(self, node, label):
        self.free[node] -= 1
        self.quarantined.append(label)

    def spawn(self, kind, *args):
        self.supervisors.append(StandInSupervisor(*args))
        return LocalHandle(self.supervisors[-1])

    async def start(self, gpus, **settings):
        self.free += Counter(gpus)
        settings = {"tensor_parallel_size": 3, "min_gpus": 2, "regrow_delay": 0} | settings
        model = asyncio.ensure_future(asyncio.sleep(0))
        self.owner = owner.Owner(Settings(model="any", **settings), [model], lambda view: None)
        await self.owner.start()

    async def serving(self, epoch):
        await until(lambda: (self.owner.view.phase, self.owner.view.epoch) == ("serving", epoch))
        return self.owner.view, self.supervisors[-1]


@pytest.fixture
def cluster(monkeypatch):
    cluster = StandInCluster()
    monkeypatch.setattr(allotment, "reserve", cluster.reserve)
    monkeypatch.setattr(allotment, "quarantine", cluster.quarantine)
    monkeypatch.setattr(allotment, "free_by_node", lambda resource: +cluster.free)
    monkeypatch.setattr(allotment, "can_run", lambda settings, *others: settings.ranks > 1)
    monkeypatch.setattr(owner, "spawn", cluster.spawn)
    monkeypatch.setattr(ray.util, "placement_group_table", cluster.table)
    monkeypatch.setattr(ray.util, "remove_placement_group", cluster.release)
    monkeypatch.setattr(ray, "kill", lambda handle: None)
    monkeypatch.setattr(resizing, "SPARE_SECONDS", 0)
    return cluster


def test_a_lost_node_is_done_without_until_ray_fills_its_bundle(cluster):
    async def scenario():
        await cluster.start("abc")
        [nodes] = cluster.groups
        nodes[0] = ""
        cluster.supervisors[-1].publish(phase="rebuilding")
        view, shrunk = await cluster.serving(epoch=2)
        assert view.shrunk_to == shrunk.settings.topology == Topology(2)
        assert shrunk.placement.bundle_of_rank == [1, 2] and view.capacity.blocks == 2

        nodes[0] = "d"
        view, grown = await cluster.serving(epoch=3)
        assert not view.shrunk_to and not grown.settings.is_shrunk and len(cluster.groups) == 1
        assert view.capacity.blocks == 3 and not grown.has_measured
        assert [incident.action for incident in view.incidents] == [
            "going on as TP 2, with 2 of 3 GPUs",
            "growing from TP 2 to TP 3",
        ]

    asyncio.run(scenario())


@pytest.mark.parametrize(("gpus", "min_gpus", "left"), [("aaa", 2, 2), ("aaaa", None, 3)])
def test_a_failing_gpu_is_put_aside(cluster, gpus, min_gpus, left):
    async def scenario():
        await cluster.start(gpus, min_gpus=min_gpus)
        cluster.supervisors[-1].publish(phase="failed", failing_gpu=("a", "cuda:1"))
        view, supervisor = await cluster.serving(epoch=2)
        assert supervisor.settings.topology == Topology(left) and not view.failing_gpu
        assert cluster.quarantined == ["cuda:1"]

    asyncio.run(scenario())


def test_an_engine_starts_on_what_there_is_and_grows(cluster):
    async def scenario():
        with pytest.raises(StartupError, match="too few"):
            await cluster.start("aa", min_gpus=None)
        await cluster.start("")
        assert cluster.owner.view.shrunk_to == Topology(2)
        cluster.free["b"] += 1
        view, _ = await cluster.serving(epoch=2)
        assert not view.shrunk_to and view.capacity.blocks == 3

    asyncio.run(scenario())


def test_a_minimum_that_the_model_does_not_fit_is_warned_of(cluster, monkeypatch):
    warnings = []
    monkeypatch.setattr(allotment, "log", SimpleNamespace(warning=warnings.append))
    asyncio.run(cluster.start("aaa", min_gpus=1))
    [warning] = warnings
    assert "min_gpus is 1, but with these settings the model needs 2" in warning
