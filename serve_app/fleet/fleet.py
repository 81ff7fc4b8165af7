"""All that an ingress knows of the other replicas, and what it does when one comes or goes."""

import asyncio
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from prometheus_client import Metric

from actors.base import log
from actors.supervision.incidents import age, timestamp
from actors.supervision.waiting import abandon, start_watched
from contracts.errors import RequestError
from contracts.monitoring import Incident
from contracts.settings import Settings
from serve_app.embeddings.served_encoder import ServedEncoder
from serve_app.fleet.adapter_catalog import AdapterCatalog
from serve_app.fleet.engine_link import EngineLink, Home
from serve_app.fleet.pace import Pace
from serve_app.fleet.peers import Peer, Peers
from serve_app.fleet.pool import EnginePool
from serve_app.fleet.reports import Entry, History, IngressReport, ingress_loss
from serve_app.fleet.served_model import ServedModel, TextReader
from serve_app.fleet.streams import Stream
from serve_app.metrics import Totals

_FIRST_REPORT_SECONDS = 7.0  # A replica that says nothing for so long is taken to be starting.
_TICK_SECONDS = 0.5
_TICKS_BETWEEN_KEEP_ALIVES = 10
_SHUTTING_DOWN = "The server is shutting down."

Served = ServedModel | ServedEncoder


class Fleet:
    def __init__(
        self,
        models: Mapping[str, tuple[Settings, Any]],
        read_text: TextReader,
        pace: Pace,
        rank: int = 0,
        new_peers: Callable[..., Peers] = Peers,
    ) -> None:
        """`models` has the settings and any handle of each engine deployment, by its name."""
        self.peers = new_peers(self._is_peer, IngressReport(), self)
        self.history = History()
        self.adapters = AdapterCatalog(self.review)
        self.is_draining = False
        self._totals = Totals()
        self._banned: dict[bytes, float] = {}
        home = Home(
            self.peers.me.unique_id,
            rank,
            self._totals,
            self._banned,
            lambda: pace.interval(self.open_requests),
            self._on_progress,
            self.review,
            self.on_crash,
        )
        self.models: dict[str, ServedModel] = {}  # those that generate
        self.encoders: dict[str, ServedEncoder] = {}
        for deployment, (settings, handle) in models.items():
            if settings.runner == "pooling":
                self.encoders[deployment] = ServedEncoder(settings, handle)
            else:
                self.models[deployment] = ServedModel(
                    settings, handle, read_text, home, self.adapters
                )
        self.served: list[Served] = [*self.models.values(), *self.encoders.values()]
        self._displaced: list[tuple[Stream, int]] = []  # from lost engines, and their tokens then
        self._has_started = self._is_leaving = False
        self._has_looked_for_peers = asyncio.Event()
        self._crash: str | None = None  # the error that ended a task which requests depend on

    @property
    def open_requests(self) -> int:
        return sum(model.open_requests for model in self.served)

    @property
    def links(self) -> list[EngineLink]:
        return [link for model in self.models.values() for link in model.links]

    @property
    def has_served(self) -> bool:
        return any(model.has_served for model in self.served)

    async def start(self) -> None:
        """Returns once the tokenizers are read. Engines may come before that, or long after."""
        texts = [model.first_text for model in self.models.values() if model.first_text]
        self._ticking = start_watched(self._tick(), self.on_crash)
        await self.peers.start()
        self._has_looked_for_peers.set()
        self.review()
        await asyncio.gather(*texts, self.adapters.until_read())
        self._has_started = True
        self.review()

    async def until_fit_to_listen(self) -> None:
        """A new server must say at once that it is loading. A running one's new ingress must not.

        It leaves connections to the others, or in the socket's queue, until it is ready.
        """
        await self._has_looked_for_peers.wait()
        give_up = time.monotonic() + _FIRST_REPORT_SECONDS
        while not self.has_served and time.monotonic() < give_up:
            if all(peer.report for peer in self.peers.all.values()):
                break
            await asyncio.sleep(0.02)
        while self.has_served and not self._has_started:
            await asyncio.sleep(0.02)

    def check_health(self) -> None:
        """Raises if only a new ingress can help."""
        if self._crash:
            raise RuntimeError(self._crash)

    async def drain(self) -> None:
        """Stop admitting, and give open streams time to finish."""
        self.is_draining = True
        give_up = time.monotonic() + max(model.settings.drain_timeout for model in self.served)
        for model in self.served:
            model.refuse(_SHUTTING_DOWN)
        if self.open_requests:
            log.info(f"Finishing {self.open_requests} open requests.")
        while self.open_requests and time.monotonic() < give_up:
            await asyncio.sleep(0.05)
        self._fail_all(RequestError("The server shut down.", 503))

    async def stop(self) -> None:
        self._is_leaving = True
        abandon(self._ticking)
        for link in self.links:
            link.release()
        self.review()
        await self.peers.stop()

    def named(self, name: str) -> Served:
        for model in self.served:
            if name in model.names or name in model.adapters:
                return model
        served = ", ".join(model.names[0] for model in self.served)
        message = f"The model {name[:200]} does not exist. This server has {served}."
        raise RequestError(message, 404, "model", "model_not_found")

    def model(self, name: str | None) -> ServedModel:
        """A request that names none gets the first that generates."""
        model = self.named(name) if name else self.served[0]
        if isinstance(model, ServedEncoder):
            message = f"{model.names[0]} is only for /v1/embeddings, /rerank and /score."
            raise RequestError(message, param="model")
        return model

    def encoder(self, name: str | None) -> ServedEncoder:
        """A request that names none gets the first encoder."""
        model = self.named(name) if name else next(iter(self.encoders.values()), self.served[0])
        if isinstance(model, ServedModel):
            message = f"{model.names[0]} generates text. It is no embedding model or reranker."
            raise RequestError(message, param="model")
        return model

    async def pool(self, name: str | None) -> EnginePool:
        return await self.model(name).pool(name)

    def unavailable_reason(self) -> str | None:
        """Once every model has loaded, one that can serve is reason enough to send requests."""
        if self._crash or self.is_draining:
            return self._crash or _SHUTTING_DOWN
        reasons = {model: model.unavailable_reason() for model in self.served}
        for model, reason in reasons.items():
            if reason and not model.has_served:
                return reason
        return None if None in reasons.values() else next(iter(reasons.values()))

    def review(self) -> None:
        """Act on whatever has changed, and tell the other replicas."""
        for model in self.models.values():
            model.review()
        self.adapters.review(own for m in self.models.values() for own in (m.settings, *m.versions))
        self._end_pauses()
        now = time.time()
        for fingerprint in [key for key, until in self._banned.items() if until < now]:
            del self._banned[fingerprint]
        released = frozenset(link.peer.id for link in self.links if link.is_released)
        started, leaving, banned = self._has_started, self._is_leaving, dict(self._banned)
        adapters = self.adapters.settled_changes
        self.peers.publish(
            IngressReport(started, leaving, released, banned, self.history, adapters)
        )

    # For `Peers`.

    def on_report(self, peer: Peer) -> None:
        if peer.deployment in self.encoders:
            self.encoders[peer.deployment].update(peer)
            self.review()
            return
        self.history = self.history.merged(peer.report.history)
        self.adapters.hear(peer.report.adapters)
        if isinstance(peer.report, IngressReport):
            self._banned |= peer.report.banned
        elif not self._is_leaving:
            self.models[peer.deployment].update(peer)
        self.review()

    def on_gone(self, peer: Peer, cause: str) -> None:
        if peer.deployment in self.models:
            self._on_engine_gone(self.models[peer.deployment], peer, cause)
        elif peer.deployment in self.encoders:
            self._on_encoder_gone(self.encoders[peer.deployment], peer, cause)
        elif entry := ingress_loss(peer.id, peer.report, cause):
            self.history = self.history.with_entries(entry)
        self.review()

    def on_crash(self, error: BaseException) -> None:
        self._crash = f"An internal task raised {error!r}. Serve will replace this ingress."
        log.error(self._crash, exc_info=error)
        for model in self.served:
            model.refuse(self._crash)
        self._fail_all(RequestError(self._crash, 503))

    # For other ingresses, which may call these from another thread.

    def totals(self) -> Totals:
        return self._totals

    def counters(self) -> dict[str, list[Metric]]:
        """What this ingress has counted for each engine."""
        return {link.peer.id: link.metrics.collect() for link in self.links}

    def _is_peer(self, deployment: str) -> bool:
        return deployment in (*self.models, *self.encoders, self.peers.me.deployment_id.name)

    def _on_engine_gone(self, model: ServedModel, peer: Peer, cause: str) -> None:
        orphans, report = model.remove(peer), peer.report
        if report is None or not report.has_started:
            if not model.links:
                model.loss = model.loss or "its replica failed to start"
            return
        name = report.settings.names[0]
        entries = [Entry(peer.id, name, incident) for incident in report.view.incidents]
        if report.crash or orphans or not report.is_leaving:
            model.loss = f"engine replica {peer.id} {'failed' if report.crash else cause}"
            has_others = any(link.state == "serving" for link in model.links)
            action = "moved its streams" if has_others else "its streams wait for its successor"
            log.error(f"Incident: {model.loss}; {action}.")
            incident = Incident(timestamp(), model.loss, action, pause_ms=None)
            entries.append(Entry(peer.id, name, incident, lost="engine"))
            self._displaced += [(stream, len(stream.answer)) for stream in orphans]
        self.history = self.history.with_entries(*entries)

    def _on_encoder_gone(self, encoder: ServedEncoder, peer: Peer, cause: str) -> None:
        loss, action = f"encoder replica {peer.id} {cause}", "its requests are sent again"
        if encoder.remove(peer, loss):
            log.error(f"Incident: {loss}; {action}.")
            incident = Incident(timestamp(), loss, action, pause_ms=None)
            entry = Entry(peer.id, encoder.names[0], incident, lost="engine")
            self.history = self.history.with_entries(entry)

    def _on_progress(self) -> None:
        if self._displaced:
            self._end_pauses()

    def _end_pauses(self) -> None:
        """A lost engine's pause lasts until its model is served, and all its streams go on."""
        if self._displaced:
            still_open = set(self._streams())
            self._displaced = [
                (stream, tokens)
                for stream, tokens in self._displaced
                if stream in still_open and len(stream.answer) == tokens
            ]
        unended = [entry for entry in self.history.entries if entry.incident.pause_ms is None]
        if self._displaced or not unended:
            return
        served = {link.report.settings.names[0] for link in self.links if link.state == "serving"}
        served |= {encoder.names[0] for encoder in self.encoders.values() if encoder.replicas}
        for entry in unended:
            if entry.model in served:
                ended = replace(entry.incident, pause_ms=max(0, round(1000 * age(entry.incident))))
                self.history = self.history.with_entries(entry._replace(incident=ended))

    async def _tick(self) -> None:
        for tick in itertools.count(1):
            await asyncio.sleep(_TICK_SECONDS)
            self.review()
            for model in self.models.values():
                model.show_demand()
            if tick % _TICKS_BETWEEN_KEEP_ALIVES == 0:
                for stream in self._streams():
                    stream.wake_if_silent(asyncio.get_running_loop().time())

    def _streams(self) -> list[Stream]:
        pools = [pool for model in self.models.values() for pool in model.pools]
        return [stream for pool in pools for stream in pool.streams]

    def _fail_all(self, error: RequestError) -> None:
        for model in self.models.values():
            for pool in model.pools:
                pool.fail_all(error)
