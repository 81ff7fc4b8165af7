"""The encoder deployment. A replica holds the model, and runs the waiting jobs in batches."""

import asyncio
import os
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from ray import serve

from actors.base import log
from contracts.errors import RequestError
from contracts.settings import Settings
from serve_app.deployment_names import is_ingress
from serve_app.embeddings.jobs import Encoded, Job
from serve_app.fleet.peers import Peer, Peers
from serve_app.fleet.reports import EncoderReport
from serve_app.replica_start import Replica, configure_replica_logging

if TYPE_CHECKING:
    from serve_app.embeddings.model import EncoderModel

_BATCH_INPUTS = 128


def _count_inputs(jobs: list[Job]) -> int:
    return sum(len(job.inputs) for job in jobs)


class Encoder(Replica):
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        configure_replica_logging("Encoder")
        self._settings = settings
        self._busy_since: float | None = None
        self._peers = Peers(is_ingress, EncoderReport(settings), self)
        await self._peers.start()
        self._model = await asyncio.to_thread(_load, settings)
        self._peers.publish(EncoderReport(settings, self._model.context))
        log.info(f"{settings.names[0]} takes {self._model.context} tokens, on {settings.device}.")

    # Nothing waits for a batch to fill: jobs gather while the last one runs.
    @serve.batch(max_batch_size=_BATCH_INPUTS, batch_wait_timeout_s=0, batch_size_fn=_count_inputs)
    async def encode(self, jobs: list[Job]) -> list[Encoded | RequestError]:
        self._busy_since = time.monotonic()
        try:
            return await asyncio.to_thread(run_isolating_failures, self._model, jobs)
        finally:
            self._busy_since = None

    async def check_health(self) -> None:
        """Serve calls this every few seconds."""
        seconds = self._settings.recovery_timeout
        if self._busy_since and time.monotonic() - self._busy_since > seconds:
            _exit(f"A batch has run for more than {seconds:g} s.")

    async def __del__(self) -> None:
        if hasattr(self, "_peers"):
            self._peers.publish(replace(self._peers.report, is_leaving=True))
            await self._peers.stop()

    # For `Peers`. An encoder keeps nothing for an ingress, so it has no use for their news.

    def on_report(self, peer: Peer) -> None:
        pass

    def on_gone(self, peer: Peer, cause: str) -> None:
        pass

    def on_crash(self, error: BaseException) -> None:
        _exit(f"An internal task raised {error!r}.")


def run_isolating_failures(model: "EncoderModel", jobs: list[Job]) -> list[Encoded | RequestError]:
    """If a batch raises, each job is run alone, and only those that raise again fail."""
    try:
        return model.run(jobs)
    except Exception as error:
        failure = RequestError(f"The model failed on this input: {error!r:.500}", 500)
    if len(jobs) > 1:
        return [run_isolating_failures(model, [job])[0] for job in jobs]
    try:
        model.check()
    except Exception as error:  # After a CUDA error, nothing more runs in this process.
        _exit(f"The model fails on any input: {error!r}.")
    log.error(failure.message)
    return [failure]


def _load(settings: Settings) -> "EncoderModel":
    from serve_app.embeddings.model import EncoderModel

    return EncoderModel(settings)


def _exit(reason: str) -> None:
    """The ingresses then send this replica's jobs to another."""
    log.error(f"{reason} Serve will replace this replica.")
    os._exit(1)
