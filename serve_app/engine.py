"""The engine deployment. One replica is one engine, and no request's tokens pass through it."""

import asyncio
import gc
from dataclasses import replace
from typing import Any

from prometheus_client import Metric

from actors.base import log
from actors.supervision.owner import Owner
from actors.supervision.placement import decide_device
from actors.supervision.view import View
from actors.supervision.waiting import abandon, start_watched
from contracts.errors import StartupError
from contracts.requests import Vocabulary
from contracts.settings import Settings
from modeling.checkpoint.files import read_model_spec
from serve_app.deployment_names import is_ingress
from serve_app.fleet.peers import Peer, Peers
from serve_app.fleet.reports import EngineReport, ingress_loss, latest_entries
from serve_app.metrics import EngineMetrics
from serve_app.replica_start import Replica, configure_replica_logging, model_file_reader
from serve_app.text.model_text import Text

_HOLD_SECONDS = 5.0  # Serve waits for a replica's calls to end before it lets it drain.


class EngineReporter:
    """An engine's side of its dealings with the ingresses."""

    def __init__(self, settings: Settings, new_peers: Any = Peers) -> None:
        self.peers: Peers = new_peers(is_ingress, EngineReport(settings), self)
        self._metrics = EngineMetrics(settings.names[0], self.peers.me.unique_id)

    @property
    def report(self) -> EngineReport:
        assert isinstance(self.peers.report, EngineReport)
        return self.peers.report

    def publish(self, **changes: Any) -> None:
        self.peers.publish(replace(self.report, **changes))

    def on_view(self, view: View) -> None:
        self._metrics.note_incidents(view.incidents)
        self.publish(view=view)

    async def leave(self) -> None:
        """Returns once every ingress has moved or finished the streams that it had here."""
        self.publish(is_leaving=True)
        while self.report.has_started and any(map(self._is_needed_by, self.peers.all.values())):
            await asyncio.sleep(0.05)
        await self.peers.stop()

    def _is_needed_by(self, ingress: Peer) -> bool:
        report = ingress.report
        if report is None or report.is_leaving:
            return False
        return self.peers.me.unique_id not in report.released

    # For `Peers`.

    def on_report(self, peer: Peer) -> None:
        self.publish(
            history=self.report.history.merged(peer.report.history),
            adapters=latest_entries(self.report.adapters, peer.report.adapters),
        )

    def on_gone(self, peer: Peer, cause: str) -> None:
        self._metrics.retire(peer.id)
        if scheduler := self.report.view.scheduler:
            scheduler.drop.remote(peer.id)
        if entry := ingress_loss(peer.id, peer.report, cause):
            log.error(f"Incident: {entry.incident.cause}; {entry.incident.action}.")
            self.publish(history=self.report.history.with_entries(entry))

    def on_crash(self, error: BaseException) -> None:
        crash = f"an internal task raised {error!r}. Serve will replace this replica."
        log.error(f"The engine has stopped: {crash}", exc_info=error)
        self.publish(crash=crash)

    # For the ingresses, which may call it from another thread.

    def counters(self, by_ingress: dict[str, list[Metric]]) -> list[Metric]:
        return self._metrics.with_counts_of(by_ingress)


class Engine(Replica):
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        configure_replica_logging("Engine")
        # The actors start while the model's files are read.
        loop, reader = asyncio.get_running_loop(), model_file_reader([settings])
        model = loop.run_in_executor(reader, read_model_spec, settings)
        vocabulary = loop.run_in_executor(reader, _read_vocabulary, settings)
        self._reporter = reporter = EngineReporter(settings)
        self._owner = Owner(decide_device(settings), [model, vocabulary], reporter.on_view)
        starting = asyncio.create_task(self._owner.start())
        try:
            await asyncio.gather(model, vocabulary, starting, reporter.peers.start())
        except StartupError:
            abandon(starting)
            await self._owner.stop()
            raise
        self._supervising = start_watched(self._owner.wait(), reporter.on_crash)
        if reason := model.result().why_text_only:
            log.info(f"This model takes no images, because {reason}.")
        reporter.publish(model=model.result())
        gc.freeze()

    async def check_health(self) -> None:
        """Serve replaces a replica that keeps raising here. A recovering engine is healthy."""
        if crash := self._reporter.report.crash:
            raise RuntimeError(crash)

    async def hold(self) -> None:
        """Stands for one open request for a while, so that Serve's autoscaler counts it."""
        await asyncio.sleep(_HOLD_SECONDS)

    async def __del__(self) -> None:
        """Serve calls this to stop the replica, and kills it after `drain_timeout`."""
        if hasattr(self, "_owner"):
            await self._reporter.leave()
            await self._owner.stop()


def _read_vocabulary(settings: Settings) -> Vocabulary:
    return Text(settings).vocabulary
