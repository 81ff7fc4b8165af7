"""How the replicas of an application find each other, exchange reports, and notice a loss.

These are plain actor calls, not Serve's. Serve would count them as load, and it routes none to a
replica that is starting or stopping, which is when a replica has most to say.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray
from ray import serve
from ray.exceptions import ActorDiedError, RayError
from ray.serve._private.common import ReplicaID
from ray.serve._private.constants import SERVE_NAMESPACE

from actors.base import log, this_process
from actors.supervision.fencing import fence, is_stopped
from actors.supervision.waiting import abandon, start_watched, within
from contracts.monitoring import Process
from serve_app.fleet.reports import IngressReport, Report

_HEARTBEAT_SECONDS = 1.0
_SIBLING_HEARTBEAT_SECONDS = 10.0  # Ingresses leave it to the engines to watch them closely.
_SILENCE_SECONDS = 7.0
# Moving a silent engine's streams is harmless, and killing one that is only slow is not.
_KILL_SECONDS = 23.0  # of further silence
_ANSWER_SECONDS = 2.0


@dataclass(eq=False)
class Peer:
    """Another replica."""

    id: str
    deployment: str
    process: Process | None = None
    report: Any = None  # its latest, once it has sent one
    is_silent: bool = False
    handle: Any = None
    told: Report | None = None  # the last of this replica's reports that it took
    wake: asyncio.Event = field(default_factory=asyncio.Event)  # set to call it at once


class Observer(Protocol):
    def on_report(self, peer: Peer) -> None:
        """It has sent a report, or fallen silent, or answers again."""

    def on_gone(self, peer: Peer, cause: str) -> None: ...

    def on_crash(self, error: BaseException) -> None: ...


class Peers:
    """A newcomer sends its report to all that are there, and they answer with theirs."""

    def __init__(self, wanted: Callable[[str], bool], report: Report, observer: Observer) -> None:
        """`wanted` says by a deployment's name whether its replicas are peers."""
        self._wanted = wanted
        self.report = report
        self._observer = observer
        self.me = serve.get_replica_context().replica_id
        self.process = this_process()
        self.all: dict[str, Peer] = {}
        self._gone: set[str] = set()
        self._watchers: dict[Peer, asyncio.Task[None]] = {}
        self._loop = asyncio.get_running_loop()

    async def start(self) -> None:
        global _here
        _here = self
        for actor in await asyncio.to_thread(ray.util.list_named_actors, all_namespaces=True):
            if actor["namespace"] == SERVE_NAMESPACE and ReplicaID.is_full_id_str(actor["name"]):
                self._meet(ReplicaID.from_full_id_str(actor["name"]))

    def publish(self, report: Report) -> None:
        if report != self.report:
            self.report = report
            for peer in self.all.values():
                peer.wake.set()

    async def stop(self) -> None:
        """Deliver the last report first, so that nobody takes this replica's exit for a loss."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SILENCE_SECONDS):
                while any(p.report and p.told is not self.report for p in self.all.values()):
                    await asyncio.sleep(0.02)
        for watcher in self._watchers.values():
            abandon(watcher)

    async def ask(self, peer: Peer, method: str, *args: Any) -> Any:
        """Call a method of the peer's observer, which may run in another thread than its loop.

        Returns None if there is no answer soon.
        """
        if peer.handle is None or peer.is_silent:
            return None
        with contextlib.suppress(RayError, TimeoutError):
            call = peer.handle.__ray_call__.remote(_answer, method, *args)
            return await asyncio.wait_for(call, _ANSWER_SECONDS)
        return None

    def _meet(self, replica: ReplicaID) -> Peer | None:
        name, deployment = replica.unique_id, replica.deployment_id
        is_new = name not in self.all and name not in self._gone and replica != self.me
        is_ours = deployment.app_name == self.me.deployment_id.app_name
        if is_new and is_ours and self._wanted(deployment.name):
            peer = self.all[name] = Peer(name, deployment.name)
            watching = self._watch(peer, replica.to_full_id_str())
            self._watchers[peer] = start_watched(watching, self._observer.on_crash)
        return self.all.get(name)

    def _receive(self, sender: ReplicaID, process: Process, report: Report) -> None:
        if peer := self._meet(sender):
            if peer.report is None:
                peer.wake.set()
            peer.process, peer.report = process, report
            try:
                self._observer.on_report(peer)
            except Exception as error:  # The event loop would only log it.
                self._observer.on_crash(error)

    async def _watch(self, peer: Peer, actor_name: str) -> None:
        try:
            peer.handle = await asyncio.to_thread(ray.get_actor, actor_name, SERVE_NAMESPACE)
        except ValueError:
            cause = "died"
        else:
            cause = await self._keep_in_touch(peer)
        del self.all[peer.id], self._watchers[peer]
        self._gone.add(peer.id)
        self._observer.on_gone(peer, cause)

    async def _keep_in_touch(self, peer: Peer) -> str:
        """Returns once it has gone, with the cause."""
        is_sibling = peer.deployment == self.me.deployment_id.name
        pause = _SIBLING_HEARTBEAT_SECONDS if is_sibling else _HEARTBEAT_SECONDS
        while True:
            peer.wake.clear()
            call = asyncio.ensure_future(self._tell(peer))
            try:
                if cause := await self._outwait(peer, call):
                    return cause
                call.result()
            except ActorDiedError:
                return "died"
            finally:
                abandon(call)
            if peer.is_silent:
                peer.is_silent = False
                self._observer.on_report(peer)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(peer.wake.wait(), pause)

    async def _tell(self, peer: Peer) -> None:
        """Send the report if it is new, and otherwise a heartbeat."""
        while True:
            report = self.report
            message = () if peer.told is report else (self.me, self.process, report)
            try:
                if await peer.handle.__ray_call__.remote(_deliver, *message):
                    peer.told = report
                return
            except ActorDiedError:
                raise
            except RayError:  # It may be cut off, or dead before Ray knows so.
                await asyncio.sleep(_HEARTBEAT_SECONDS / 4)

    async def _outwait(self, peer: Peer, call: asyncio.Future[None]) -> str | None:
        """Wait for its answer. If it must be killed instead, returns the cause."""
        while not await within([call], _SILENCE_SECONDS):
            if peer.process is None:
                continue  # It may be waiting for a node.
            is_local = peer.process.node_id == self.process.node_id
            if is_local and is_stopped(peer.process):
                await _kill_here(peer.process)
                return "was stopped by a signal"
            if not peer.report.has_started:
                continue  # It may be importing.
            if not peer.is_silent:
                log.warning(f"Replica {peer.id} of {peer.deployment} doesn't answer.")
                peer.is_silent = True
                self._observer.on_report(peer)
            if await within([call], _KILL_SECONDS):
                break
            if is_local:
                await _kill_here(peer.process)
                return "stopped answering"
            # Only one side of a cut link may kill the other, and the streams are on this one.
            if not isinstance(peer.report, IngressReport):
                ray.kill(peer.handle)
                return "stopped answering"
        return None


async def _kill_here(process: Process) -> None:
    with contextlib.suppress(TimeoutError):  # It has had SIGKILL, and will run no more.
        await fence(process)


_here: Peers | None = None  # this process's, for the two functions that other replicas run in it


def _deliver(actor: object, *message: Any) -> bool:
    """False if this replica's constructor has yet to run."""
    if _here and message:
        _here._loop.call_soon_threadsafe(_here._receive, *message)
    return _here is not None


def _answer(actor: object, method: str, *args: Any) -> Any:
    return getattr(_here._observer, method)(*args) if _here else None
