"""One encoder deployment as an ingress sees it. A job that a replica dies with is sent again."""

import asyncio
from typing import Any

import numpy as np
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from actors.supervision.waiting import abandon, within
from contracts.errors import RequestError
from contracts.settings import Settings
from serve_app.embeddings.jobs import Encoded, Input, Job
from serve_app.fleet.peers import Peer
from serve_app.fleet.reports import AdapterEntry

# A large request goes in small jobs, a few at a time, so that others' jobs get in between.
_JOB_INPUTS = 32
_JOBS_FOR_A_REPLICA = 4
_MOST_LOSSES = 3  # of replicas, while one job is open
_RETRY_SECONDS = 0.1


class ServedEncoder:
    def __init__(self, settings: Settings, handle: Any) -> None:
        self.settings, self.names = settings, settings.names
        self.adapters: dict[str, AdapterEntry] = {}  # It takes none.
        self.context: int | None = None
        self.open_requests = 0
        self.loss: str | None = None  # what became of a replica that has left it with none
        self._handle = handle
        self._peers: dict[str, Peer] = {}
        self._losses = 0
        self._refusal: str | None = None

    @property
    def replicas(self) -> list[Peer]:
        """Those that have loaded the model, and stay."""
        return [p for p in self._peers.values() if p.report.has_started and not p.report.is_leaving]

    @property
    def has_served(self) -> bool:
        return self.context is not None

    @property
    def state(self) -> str:
        if self.loss:
            return "recovering"
        return "loading" if self._peers and not self.has_served else "serving"

    def unavailable_reason(self) -> str | None:
        """None too if it has been scaled to zero, since a request would then start a replica."""
        if self.loss:
            return f"The encoder is being replaced: {self.loss}"
        return "No replica has loaded the model yet." if self.state == "loading" else None

    def update(self, peer: Peer) -> None:
        self._peers[peer.id] = peer
        if peer in self.replicas:
            self.context, self.loss = peer.report.context, None

    def remove(self, peer: Peer, loss: str) -> bool:
        """Returns whether it was serving, and so is a loss."""
        was_serving = peer in self.replicas
        self._peers.pop(peer.id, None)
        if was_serving:
            self._losses += 1
            self.loss = None if self.replicas else loss
        return was_serving

    def refuse(self, reason: str) -> None:
        """Take no more requests."""
        self._refusal = reason

    async def encode(self, inputs: list[Input], truncate_to: int | None) -> Encoded:
        if self._refusal:
            raise RequestError(self._refusal, 503)
        if self.open_requests >= self.settings.max_open_requests:
            raise RequestError("The queue is full. Try again shortly.", 429, code="queue_full")
        turns = asyncio.Semaphore(_JOBS_FOR_A_REPLICA * max(1, len(self.replicas)))

        async def part(first: int) -> Encoded:
            async with turns:
                return await self._run(Job(inputs[first : first + _JOB_INPUTS], truncate_to, first))

        self.open_requests += 1
        tasks = [asyncio.create_task(part(first)) for first in range(0, len(inputs), _JOB_INPUTS)]
        try:
            return _joined(await asyncio.gather(*tasks))
        finally:
            self.open_requests -= 1
            for task in tasks:
                abandon(task)

    async def _run(self, job: Job) -> Encoded:
        # Serve may try a dead replica several times, and a node's replicas may all die at once.
        # So what counts is a failed try before which some replica was newly lost.
        strikes, known_losses = 0, self._losses
        while strikes < _MOST_LOSSES:
            try:
                outcome = await self._call(job)
            except RayActorError:
                await asyncio.sleep(_RETRY_SECONDS)
                if self._losses > known_losses:
                    strikes, known_losses = strikes + 1, self._losses
                continue
            except RayServeException as error:
                raise RequestError(f"The model can't be served: {error}", 503) from None
            if isinstance(outcome, RequestError):
                raise outcome
            return outcome
        message = f"The model's replica was lost {_MOST_LOSSES} times while it had this request."
        raise RequestError(message, 500, code="request_faulted")

    async def _call(self, job: Job) -> Encoded | RequestError:
        """It may wait behind other jobs for any time, but not for a replica."""
        response = self._handle.encode.remote(job)
        answer, seconds_without = asyncio.ensure_future(response), 0
        try:
            while not await within([answer], 1):
                seconds_without = 0 if self.replicas else seconds_without + 1
                if seconds_without >= self.settings.recovery_timeout:
                    raise RequestError(f"No replica was ready within {seconds_without} s.", 503)
            return answer.result()
        finally:
            if not answer.done():
                response.cancel()
                abandon(answer)


def _joined(parts: list[Encoded]) -> Encoded:
    if len({part.version for part in parts}) > 1:
        message = "The model was replaced by another version while this request was open."
        raise RequestError(message, 503)
    values = np.concatenate([part.values for part in parts])
    if not np.isfinite(values).all():
        message = "The model's output is NaN or infinite. Serve it with dtype bfloat16 or float32."
        raise RequestError(message, 500, code="output_not_finite")
    return Encoded(values, sum(part.tokens for part in parts), parts[0].version)
