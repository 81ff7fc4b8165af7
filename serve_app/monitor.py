"""What `/health`, `/status`, `/metrics` and `/v1/models` say, whichever ingress answers."""

import asyncio
import time
from dataclasses import asdict
from typing import Any

from prometheus_client import Metric

from contracts.monitoring import ActorStatus, Load, Process, Role
from serve_app.embeddings.served_encoder import ServedEncoder
from serve_app.fleet.engine_link import EngineLink
from serve_app.fleet.fleet import Fleet, Served
from serve_app.fleet.peers import Peer
from serve_app.fleet.reports import AdapterEntry, EncoderReport, EngineReport, Entry
from serve_app.metrics import Scrape, Totals, engine_gauges, fleet_metrics, http_metrics

Json = dict[str, Any]

_BEST_FIRST = ("serving", "recovering", "loading", "draining", "failed")


class Monitor:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._created = int(time.time())
        self._totals: dict[str, Totals] = {}  # the last known of each ingress, dead ones too

    def unavailable_reason(self) -> str | None:
        return self._fleet.unavailable_reason()

    @property
    def state(self) -> str:
        """That of the model which is worst off."""
        if self._fleet.is_draining:
            return "draining"
        return max(map(_state_of, self._fleet.served), key=_BEST_FIRST.index)

    @property
    def open_requests(self) -> int:
        """Running or waiting, on any ingress. No engine is asked, so it is cheap to poll."""
        unplaced = sum(model.unplaced for model in self._fleet.models.values())
        return unplaced + sum(link.open_requests for link in self._fleet.links)

    def cards(self) -> list[Json]:
        models = self._fleet.served
        bases = [self.card(name) for model in models for name in model.names]
        return bases + [self._adapter_card(e) for model in models for e in model.adapters.values()]

    def card(self, name: str) -> Json:
        model = self._fleet.named(name)
        if name not in model.names:
            return self._adapter_card(model.adapters[name])
        pools = [] if isinstance(model, ServedEncoder) else model.pools
        settings = next((pool.settings for pool in pools if name in pool.names), model.settings)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "stillup"}
        return card | {"root": settings.model, "max_model_len": _context_of(model)}

    def _adapter_card(self, entry: AdapterEntry) -> Json:
        return self.card(entry.base) | {"id": entry.name, "root": entry.path, "parent": entry.base}

    async def status(self) -> Json:
        fleet = self._fleet
        links, models = fleet.links, fleet.served
        loads, totals = await asyncio.gather(_loads(links), self._ask_ingresses("totals"))
        self._totals |= totals
        engines = [_describe_engine(link, load) for link, load in zip(links, loads, strict=True)]
        engines += [
            _describe_replica(p, "loading") for m in fleet.models.values() for p in m.starting
        ]
        engines += [_describe_replica(peer, "serving") for peer in self._encoder_replicas()]
        reasons = [_reason_of(model) for model in models]
        encoding = sum(encoder.open_requests for encoder in fleet.encoders.values())
        unplaced = sum(model.unplaced for model in fleet.models.values())
        return {
            "state": self.state,
            "reason": next(filter(None, reasons), None),
            "epoch": sum(link.report.view.epoch for link in links),
            "model": models[0].names[0],
            "replica": fleet.peers.me.unique_id,
            "max_model_len": _context_of(models[0]),
            "models": [
                {
                    "model": model.names[0],
                    "state": _state_of(model),
                    "engines": _engine_count(model),
                }
                for model in models
            ],
            "engines": engines,
            "actors": self._actors(),
            "requests": {
                "running": sum(load.running for load in loads) + encoding,
                "waiting": sum(load.waiting for load in loads) + unplaced,
            },
            "prefills": [
                {"computed": done, "tokens": total}
                for load in loads
                for done, total in load.prefills
            ],
            "kv": {
                "total_blocks": sum(link.blocks for link in links),
                "used_blocks": sum(load.used_blocks for load in loads),
            },
            "tokens": {
                "prompt": sum(totals.prompt for totals in self._totals.values()),
                "generated": sum(totals.generated for totals in self._totals.values()),
            },
            "preemptions": sum(totals.preemptions for totals in self._totals.values()),
            "drafts": {
                "rounds": sum(totals.draft_rounds for totals in self._totals.values()),
                "verified": sum(totals.drafted for totals in self._totals.values()),
                "accepted": sum(totals.accepted for totals in self._totals.values()),
            },
            "steps": sum(load.steps for load in loads),
            "incidents": self._incidents(),
        }

    async def scrape(self) -> Scrape:
        fleet, links = self._fleet, self._fleet.links
        loads, counted, totals = await asyncio.gather(
            _loads(links), self._ask_ingresses("counters"), self._ask_ingresses("totals")
        )

        async def counters(link: EngineLink) -> list[Metric]:
            """The engine adds them up, since it still has those of ingresses that have gone."""
            engine = link.peer.id
            by_ingress = {name: own[engine] for name, own in counted.items() if engine in own}
            return await fleet.peers.ask(link.peer, "counters", by_ingress) or []

        families = await asyncio.gather(*map(counters, links))
        for link, load in zip(links, loads, strict=True):
            is_healthy = not (fleet.is_draining or link.unavailable_reason())
            report = link.report
            families.append(
                engine_gauges(link.peer.id, report.settings, report.view, load, is_healthy)
            )
        serving = {
            model.names[0]: sum(not link.unavailable_reason() for link in model.links)
            for model in fleet.models.values()
        }
        serving |= {encoder.names[0]: len(encoder.replicas) for encoder in fleet.encoders.values()}
        wanted = {m.names[0] for m in fleet.served if m.unavailable_reason()}
        families.append(fleet_metrics(serving, wanted, fleet.history.losses))
        return Scrape([*families, http_metrics(totals)])

    def _encoder_replicas(self) -> list[Peer]:
        return [peer for encoder in self._fleet.encoders.values() for peer in encoder.replicas]

    def _other_ingresses(self) -> list[Peer]:
        peers = self._fleet.peers
        own = peers.me.deployment_id.name
        return [peer for peer in peers.all.values() if peer.deployment == own and peer.report]

    async def _ask_ingresses(self, method: str) -> dict[str, Any]:
        """The answers of those that give one soon, and of this one, by their replicas' ids."""
        fleet, others = self._fleet, self._other_ingresses()
        answers = await asyncio.gather(*(fleet.peers.ask(peer, method) for peer in others))
        found = {peer.id: answer for peer, answer in zip(others, answers, strict=True) if answer}
        return found | {fleet.peers.me.unique_id: getattr(fleet, method)()}

    def _actors(self) -> list[Json]:
        peers = self._fleet.peers
        ingresses = {peer.id: peer.process for peer in self._other_ingresses()}
        ingresses[peers.me.unique_id] = peers.process
        actors = [(name, _replica("ingress", ingresses[name])) for name in sorted(ingresses)]
        for link in self._fleet.links:
            own = [_replica("engine", link.peer.process), *link.report.view.actors]
            actors += [(link.peer.id, actor) for actor in own]
        actors += [(p.id, _replica("encoder", p.process)) for p in self._encoder_replicas()]
        return [
            {k: v for k, v in asdict(actor).items() if v is not None} | {"replica": replica}
            for replica, actor in actors
        ]

    def _incidents(self) -> list[Json]:
        present = [
            Entry(link.peer.id, link.report.settings.names[0], incident)
            for link in self._fleet.links
            for incident in link.report.view.incidents
        ]
        return [
            asdict(entry.incident) | {"replica": entry.replica, "model": entry.model}
            for entry in self._fleet.history.with_entries(*present).entries
        ]


async def _loads(links: list[EngineLink]) -> list[Load]:
    return await asyncio.gather(*(link.load() for link in links))


def _state_of(model: Served) -> str:
    """That of its best engine."""
    if isinstance(model, ServedEncoder):
        return model.state
    states = [link.state for link in model.links]
    if model.loss or (model.starting and model.has_served):
        states.append("recovering")
    elif model.starting or (not states and model.unavailable_reason()):
        states.append("loading")
    return min(states, key=_BEST_FIRST.index, default="serving")


def _reason_of(model: Served) -> str | None:
    if isinstance(model, ServedEncoder):
        return model.loss
    if _state_of(model) == "serving":
        return None
    return next(filter(None, (link.reason for link in model.links)), model.loss)


def _engine_count(model: Served) -> int:
    return len(model.replicas if isinstance(model, ServedEncoder) else model.links)


def _context_of(model: Served) -> int | None:
    if isinstance(model, ServedEncoder):
        return model.context
    return min((pool.context for pool in model.pools), default=None)


def _replica(role: Role, process: Process | None) -> ActorStatus:
    assert process
    return ActorStatus(role, process.pid, process.node)


def _describe_engine(link: EngineLink, load: Load) -> Json:
    return {
        "replica": link.peer.id,
        "model": link.report.settings.names[0],
        "state": link.state,
        "reason": link.reason or None,
        "epoch": link.report.view.epoch,
        "requests": {"running": load.running, "waiting": load.waiting},
        "kv": {"total_blocks": link.blocks, "used_blocks": load.used_blocks},
        "gpus": _describe_gpus(link.report),
        "max_model_len": link.context,
    }


def _describe_replica(peer: Peer, state: str) -> Json:
    """One without a scheduler: an encoder, or an engine that is starting."""
    return {
        "replica": peer.id,
        "model": peer.report.settings.names[0],
        "state": state,
        "reason": None,
        "epoch": 0,
        "requests": {"running": 0, "waiting": 0},
        "kv": {"total_blocks": 0, "used_blocks": 0},
        "gpus": _describe_gpus(peer.report),
        "max_model_len": None,
    }


def _describe_gpus(report: EngineReport | EncoderReport) -> Json:
    return {
        "used": report.topology.gpus,
        "wanted": report.settings.ranks,
        "topology": str(report.topology),
    }
