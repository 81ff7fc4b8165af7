"""One engine deployment as an ingress sees it. During an update it has several versions."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

from actors.supervision.waiting import ignore_error
from contracts.errors import RequestError
from contracts.settings import Settings
from serve_app.fleet.adapter_catalog import AdapterCatalog
from serve_app.fleet.engine_link import EngineLink, Home
from serve_app.fleet.handover import Condition
from serve_app.fleet.peers import Peer
from serve_app.fleet.pool import EnginePool
from serve_app.fleet.reports import AdapterList
from serve_app.fleet.streams import Stream
from serve_app.text.model_text import Text

_NEW_HOLDS_AT_ONCE = 64  # Each takes a millisecond of the event loop that the streams share.

TextReader = Callable[[Settings], asyncio.Future[Text]]


class ServedModel:
    def __init__(
        self,
        settings: Settings,
        handle: Any,
        read_text: TextReader,
        home: Home,
        catalog: AdapterCatalog,
    ) -> None:
        """`settings` are this ingress's version. `handle` is None if nothing scales the engines."""
        self.settings = settings
        self.pools: list[EnginePool] = []
        self.starting: list[Peer] = []
        self.has_served = False
        self.loss: str | None = None  # what became of an engine that has left it with none
        self._handle = handle
        self._read_text = read_text
        self._home = home
        self._catalog = catalog
        # Read while the first engine loads. Any later version's is read when it appears.
        self.first_text: asyncio.Future[Text] | None = read_text(settings)
        self._waiting = 0  # requests that have no pool yet
        self._changed = asyncio.Event()
        self._refusal: str | None = None
        self._holds: list[tuple[Any, asyncio.Future[Any]]] = []

    @property
    def open_requests(self) -> int:
        return self._waiting + sum(pool.open_requests for pool in self.pools)

    @property
    def unplaced(self) -> int:
        """The open requests that no engine has."""
        return self.open_requests - sum(len(link.scheduler.ids) for link in self.links)

    @property
    def links(self) -> list[EngineLink]:
        return [link for pool in self.pools for link in pool.links]

    @property
    def versions(self) -> list[Settings]:
        """Those of its engines, or this ingress's own while it has none."""
        engines = [link.peer for link in self.links] + self.starting
        return [peer.report.settings for peer in engines] or [self.settings]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for settings in self.versions for name in settings.names))

    @property
    def adapters(self) -> AdapterList:
        lists = map(self._catalog.listed, self.versions)
        return {name: entry for listed in lists for name, entry in listed.items()}

    def unavailable_reason(self) -> str | None:
        """None too if it has been scaled to zero, since a request would then start an engine."""
        reasons = [link.unavailable_reason() for link in self.links if link.state != "draining"]
        if reasons:
            return None if None in reasons else reasons[0]
        if self.loss:
            return f"The engine is being replaced: {self.loss}"
        if self.starting or self._handle is None:
            return "No engine has loaded the model yet."
        return None

    async def pool(self, name: str | None) -> EnginePool:
        """The version for a new request. It waits if there is none with an engine that stays."""
        if (pool := self._choose_pool(name)) is not None:
            return pool
        if self._waiting >= self.settings.max_open_requests:
            raise RequestError("The queue is full. Try again shortly.", 429, code="queue_full")
        self._waiting += 1
        seconds = self.settings.recovery_timeout
        try:
            async with asyncio.timeout(seconds):
                while (pool := self._choose_pool(name)) is None:
                    await self._changed.wait()
                return pool
        except TimeoutError:
            message = f"No engine was ready within {seconds:g} s. {self.unavailable_reason() or ''}"
            raise RequestError(message.strip(), 503) from None
        finally:
            self._waiting -= 1

    def update(self, peer: Peer) -> None:
        if not peer.report.has_started:
            if peer not in self.starting:
                self.starting.append(peer)
            return
        if peer in self.starting:
            self.starting.remove(peer)
        link = next((link for link in self.links if link.peer is peer), None) or self._add(peer)
        link.update()

    def remove(self, peer: Peer) -> list[Stream]:
        """Returns the streams that the engine leaves behind."""
        if peer in self.starting:
            self.starting.remove(peer)
        for pool in self.pools:
            for link in pool.links:
                if link.peer is peer:
                    return pool.remove(link)
        return []

    def review(self) -> None:
        for pool in self.pools:
            pool.review()
        if any(link.condition is Condition.SERVING for link in self.links):
            self.loss = None
        # Serve starts only the newest version, so once another is up, a lost one won't be back.
        for pool in [pool for pool in self.pools if not pool.links and self.links]:
            pool.refusal = "The model was replaced by another version while this request was open."
            pool.fail_all(RequestError(pool.refusal, 503))
            self.pools.remove(pool)
        self._wake_waiting()

    def refuse(self, reason: str) -> None:
        """Take no more requests."""
        self._refusal = reason
        for pool in self.pools:
            pool.refusal = reason
        self._wake_waiting()

    def show_demand(self) -> None:
        """Keep as many Serve calls pending on the engines as there are open requests.

        Serve's autoscaler counts those, and can't see the calls that carry the requests.
        """
        if self._handle is None:
            return
        self._holds = [hold for hold in self._holds if not hold[1].done()]
        while len(self._holds) > self.open_requests:
            self._holds.pop()[0].cancel()
        for _ in range(min(self.open_requests - len(self._holds), _NEW_HOLDS_AT_ONCE)):
            response = self._handle.hold.remote()
            ignore_error(answer := asyncio.ensure_future(response))
            self._holds.append((response, answer))

    def _wake_waiting(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _choose_pool(self, name: str | None) -> EnginePool | None:
        """Each version gets a share by its engines, so that an update overloads none."""
        if self._refusal:
            raise RequestError(self._refusal, 503)
        ranks: dict[EngineLink, tuple[bool, bool, Condition]] = {}
        pool_of: dict[EngineLink, EnginePool] = {}
        for pool in self.pools:
            if name and name not in pool.names and name not in self._catalog.listed(pool.settings):
                continue
            is_unread = not pool.text.done() or pool.text.exception() is not None
            for link in pool.links:
                if not link.report.is_leaving:
                    is_down = link.condition >= Condition.REBUILDING
                    ranks[link], pool_of[link] = (is_down, is_unread, link.condition), pool
        if not ranks:
            return None
        best = min(ranks.values())
        pool = pool_of[random.choice([link for link, rank in ranks.items() if rank == best])]
        pool.chosen_at = time.monotonic()
        return pool

    def _add(self, peer: Peer) -> EngineLink:
        link, report = EngineLink(peer, self._home), peer.report
        self.has_served, self.loss = True, None
        for pool in self.pools:
            if pool.matches(report):
                pool.add(link)
                return link
        if self.first_text and report.settings == self.settings:
            text, self.first_text = self.first_text, None
        else:
            revision = report.model.commit or report.settings.revision
            text = self._read_text(report.settings.model_copy(update={"revision": revision}))
        self.pools.append(EnginePool(link, text, self._home))
        self.pools[-1].refusal = self._refusal
        return link
