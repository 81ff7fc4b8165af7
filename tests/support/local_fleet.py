"""Ingresses and engines in this process, with real schedulers. Reports travel by plain calls."""

import asyncio
from array import array
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from ray.exceptions import ActorDiedError
from ray.serve._private.common import DeploymentID, ReplicaID

from contracts.cache_kinds import Capacity
from contracts.monitoring import Process
from contracts.requests import DEFAULT_TENANT
from contracts.settings import Settings
from serve_app.deployment_names import ENGINE, INGRESS
from serve_app.engine import EngineReporter
from serve_app.fleet.fleet import Fleet
from serve_app.fleet.pace import Pace
from serve_app.fleet.peers import Peer
from serve_app.fleet.streams import Stream
from serve_app.monitor import Monitor
from tests.support.local_handle import LocalHandle, until
from tests.support.local_scheduler import EchoWorker, start_scheduler, submission


class LocalPeers:
    """Stands in for `Peers`."""

    def __init__(self, everyone, name, deployment, wanted, report, observer):
        self.me = ReplicaID(name, DeploymentID(deployment, "app"))
        self.process = Process("node", "127.0.0.1", len(everyone), 0)
        self.everyone, self.wanted, self.report, self.observer = everyone, wanted, report, observer
        self.all = {}

    async def start(self):
        self.everyone[self.me.unique_id] = self
        for other in list(self.everyone.values()):
            self.tell(other)
            other.tell(self)

    def publish(self, report):
        if report != self.report:
            self.report = report
            for other in self.everyone.values():
                asyncio.get_running_loop().call_soon(self.tell, other)

    def tell(self, other):
        name, deployment = self.me.unique_id, self.me.deployment_id.name
        both_live = {name, other.me.unique_id} <= self.everyone.keys()
        if both_live and other is not self and other.wanted(deployment):
            peer = other.all.setdefault(name, Peer(name, deployment, self.process))
            peer.report = self.report
            other.observer.on_report(peer)

    async def stop(self):
        await asyncio.sleep(0)

    async def ask(self, peer, method, *args):
        return None if peer.is_silent else getattr(self.everyone[peer.id].observer, method)(*args)

    def exit(self):
        del self.everyone[self.me.unique_id]
        for other in list(self.everyone.values()):
            if peer := other.all.pop(self.me.unique_id, None):
                other.observer.on_gone(peer, "died")


class GatedWorker(EchoWorker):
    """Makes steps only while `going` is set."""

    def __init__(self):
        super().__init__()
        self.going = asyncio.Event()
        self.going.set()

    async def step(self, pickled_plan):
        await asyncio.sleep(0.001)
        await self.going.wait()
        return await super().step(pickled_plan)


class LocalEngine:
    async def start(self, new_peers, settings, around, view):
        self.reporter = EngineReporter(settings, new_peers)
        self.id, self.is_dead = self.reporter.peers.me.unique_id, False
        await self.reporter.peers.start()
        self.scheduler = await start_scheduler(num_scheduler_steps=1)
        self.worker = GatedWorker()
        await self.scheduler.resume(1, [LocalHandle(self.worker)], True)

        async def network(name, call):
            result = None if self.is_dead else await (around(name, call) if around else call())
            if self.is_dead:
                raise ActorDiedError()
            return result

        handle = LocalHandle(self.scheduler, network)
        self.show(**{"phase": "serving", "capacity": Capacity(1000, 1000)} | view, scheduler=handle)
        self.reporter.publish(model=SimpleNamespace(commit=None))
        await asyncio.sleep(0.001)
        return self

    def show(self, **view):
        self.reporter.on_view(replace(self.reporter.report.view, **view))

    async def load(self):
        load = await self.scheduler.load()
        return load.running + load.waiting

    def die(self):
        self.is_dead = True
        self.worker.going.clear()
        self.reporter.peers.exit()

    async def leave(self):
        await self.reporter.leave()
        self.die()


class LocalIngress:
    def __init__(self, fleet):
        self.fleet, self.monitor = fleet, Monitor(fleet)

    async def ask(self, count=20, prompt=(1, 2), model=None, pool=None, **fields):
        pool = pool or await self.fleet.pool(model)
        prompt = prompt if isinstance(prompt, array) else array("i", prompt)
        pool.admit([prompt], 1, fields.get("tenant", DEFAULT_TENANT))
        request = replace(submission(0, 0), prompt=prompt, max_length=len(prompt) + count, **fields)
        stream = Stream(request, asyncio.Event(), incremental=False)
        pool.open(stream)
        return stream

    def engine_of(self, stream):
        return next(link.peer.id for link in self.fleet.links if stream in link.scheduler.ids)

    async def metric(self, name):
        families = (await self.monitor.scrape()).collect()
        return [s.value for family in families for s in family.samples if s.name == name]


class LocalFleet:
    def __init__(self, **settings):
        self.settings = Settings(model="none", **settings)
        self._everyone, self._count = {}, 0

    def new_fleet(self, models=None, handle=None, reading=lambda: asyncio.sleep(0)):
        def read_text(settings):
            return asyncio.ensure_future(reading())

        models = models or {ENGINE: self.settings}
        with_handles = {name: (settings, handle) for name, settings in models.items()}
        return Fleet(with_handles, read_text, Pace(), new_peers=self._new_peers(INGRESS))

    async def add_ingress(self, models=None, handle=None):
        fleet = self.new_fleet(models, handle)
        await fleet.start()
        await asyncio.sleep(0)
        return LocalIngress(fleet)

    async def add_engine(self, settings=None, deployment=ENGINE, around=None, **view):
        new_peers = self._new_peers(deployment)
        return await LocalEngine().start(new_peers, settings or self.settings, around, view)

    def _new_peers(self, deployment):
        self._count += 1
        return partial(LocalPeers, self._everyone, f"replica{self._count}", deployment)


async def answer(stream):
    await until(lambda: stream.finish or stream.error)
    return stream.error or list(stream.answer)
