"""Keeps responses for later requests, and carries background ones to their end.

It lives in an actor that no ingress owns (store_actor.py). An ingress computes each background
response's deltas, and if it is lost, another goes on from the tokens that the store has.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from contracts.errors import RequestError
from serve_app.api.fields import Json
from serve_app.api.neutral.agent_requests import AgentRequest
from serve_app.api.neutral.events import Delta, Usage
from serve_app.api.responses.bodies import Earlier
from serve_app.api.responses.events import ResponseWriter
from serve_app.api.sse import named_events
from serve_app.telemetry.records import Caller

MAX_BYTES = 256 * 2**20
MAX_AGE_SECONDS = 24 * 3600.0  # since a response ended
MAX_UNFINISHED = 1024
_ENTRY_BYTES = 1024  # about what Python takes for an entry, beside its contents
_EVENTS_WITH_RESPONSE = 4  # created, queued, in progress and the last each repeat all of it
_POLL_SECONDS = 5.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 5.0

log = logging.getLogger("stillup")


class Inputs(NamedTuple):
    """What shapes an answer, and may have changed when another ingress reads the request again."""

    model: str
    revision: str | None
    adapter: bytes | None  # its digest
    images: tuple[bytes, ...]  # their digests


@dataclass
class Job:
    """All that an ingress needs to compute a background response, or the rest of one."""

    request: AgentRequest  # with a seed, so that the answer doesn't depend on who computes it
    response_id: str
    caller: Caller
    patience_seconds: float  # for which it may wait for an ingress or an engine
    inputs: Inputs
    reads: list[list[int]] = field(default_factory=list)  # the tokens of each delta so far


class Step(NamedTuple):
    delta: Delta
    usage: Usage
    reasoning_tokens: int  # counted only with the last delta


# It raises a RequestError with status 503 if the ingress that it runs on is lost.
Generate = Callable[[Job], AsyncGenerator[Step, None]]


@dataclass
class _Entry:
    owner: bytes
    history: bytes
    response: bytes = b""  # once it has ended
    ended_at: float = 0.0
    size: int = 0
    # Only a background response has the rest, and the last two only until it ends.
    events: list[bytes] = field(default_factory=list)
    grown: asyncio.Event = field(default_factory=asyncio.Event)
    writer: ResponseWriter | None = None
    task: asyncio.Task[None] | None = None

    def current(self) -> bytes:
        return orjson.dumps(self.writer.response()) if self.writer else self.response


class ResponseStore:
    """`owner` stands for an API key. To any other owner, a response doesn't exist."""

    def __init__(self, generate: Generate) -> None:
        self._generate = generate
        self._unfinished: dict[str, _Entry] = {}
        self._ended: dict[str, _Entry] = {}  # the oldest first
        self._size = 0

    async def save(self, owner: bytes, response_id: str, kept: Earlier) -> None:
        entry = self._ended[response_id] = _Entry(owner, *kept, ended_at=time.monotonic())
        self._grow(entry, _ENTRY_BYTES + len(kept.history) + len(kept.response))

    async def start(self, owner: bytes, writer: ResponseWriter, history: bytes, job: Job) -> bytes:
        """Begin a background response, and return it as it stands."""
        entry = _Entry(owner, history, writer=writer)
        response = entry.current()
        # The job's request holds the same text again.
        size = _ENTRY_BYTES + 2 * (len(history) + len(response))
        needed = size + _EVENTS_WITH_RESPONSE * len(response)
        # The other half is for their answers' events, which can't be dropped while they run.
        has_room = sum(other.size for other in self._unfinished.values()) + needed <= MAX_BYTES // 2
        if not has_room or len(self._unfinished) >= MAX_UNFINISHED:
            message = "Too many background responses are unfinished. Try again shortly."
            raise RequestError(message, 429, code="queue_full")
        self._unfinished[writer.id] = entry
        self._grow(entry, size)
        self._record(entry, writer.create())
        entry.task = asyncio.create_task(self._run(entry, writer, job))
        return response

    async def response(self, owner: bytes, response_id: str) -> bytes:
        return self._find(owner, response_id).current()

    async def earlier(self, owner: bytes, response_id: str) -> Earlier:
        entry = self._find(owner, response_id, param="previous_response_id")
        if entry.writer:
            raise RequestError(f"{response_id} has not ended yet.", param="previous_response_id")
        return Earlier(entry.history, entry.response)

    async def events(self, owner: bytes, response_id: str, first: int) -> tuple[list[bytes], bool]:
        """Those from number `first` on, and whether they are the last. It may wait for some."""
        entry = self._find(owner, response_id)
        if not entry.events:
            raise RequestError("Only a background response can be streamed again.", param="stream")
        if entry.writer and len(entry.events) <= first:
            with suppress(TimeoutError):
                await asyncio.wait_for(entry.grown.wait(), _POLL_SECONDS)
        return entry.events[first:], entry.writer is None

    async def cancel(self, owner: bytes, response_id: str) -> bytes:
        entry = self._find(owner, response_id)
        if not entry.events:
            raise RequestError("Only a background response can be cancelled.")
        self._stop(entry)
        return entry.response

    async def delete(self, owner: bytes, response_id: str) -> None:
        self._stop(self._find(owner, response_id))
        if entry := self._ended.pop(response_id, None):
            self._size -= entry.size

    def evict(self) -> None:
        """Drop ended responses, the oldest first, while they are too old or there are too many."""
        while self._ended:
            response_id, entry = next(iter(self._ended.items()))
            if self._size <= MAX_BYTES and time.monotonic() < entry.ended_at + MAX_AGE_SECONDS:
                return
            del self._ended[response_id]
            self._size -= entry.size

    def _find(self, owner: bytes, response_id: str, param: str | None = None) -> _Entry:
        self.evict()
        entry = self._unfinished.get(response_id) or self._ended.get(response_id)
        if entry is None or entry.owner != owner:
            raise not_found(response_id, param)
        return entry

    async def _run(self, entry: _Entry, writer: ResponseWriter, job: Job) -> None:
        try:
            events = await self._generate_to_end(entry, writer, job)
        except RequestError as error:
            events = writer.fail(error)
        except Exception as error:  # Its client would otherwise poll for ever.
            log.exception("A background response failed.")
            events = writer.fail(RequestError(f"The server failed: {error!r}", 500))
        self._end(entry, writer, events)

    async def _generate_to_end(self, entry: _Entry, writer: ResponseWriter, job: Job) -> list[Json]:
        """Returns the closing events."""
        pause, stalled_at, cached_tokens = _FIRST_RETRY_SECONDS, None, 0
        while True:
            try:
                async with aclosing(self._generate(job)) as steps:
                    async for delta, usage, reasoning_tokens in steps:
                        if not job.reads:
                            cached_tokens = usage.cached_tokens  # Only the first try is told.
                            self._record(entry, writer.in_progress())
                        job.reads.append(delta.tokens)
                        self._record(entry, writer.add(delta))
                        pause, stalled_at = _FIRST_RETRY_SECONDS, None
                        if delta.finish_reason:
                            usage = usage._replace(cached_tokens=cached_tokens)
                            return writer.finish(
                                delta.finish_reason == "length", usage, reasoning_tokens
                            )
                        if self._size > MAX_BYTES:
                            raise RequestError("The store of responses is full.", 500)
                raise RequestError("The ingress stopped before the answer's end.", 503)
            except RequestError as error:
                stalled_at = stalled_at or time.monotonic()
                # A full queue is no outage, so a response may wait for its turn much longer.
                patience = {429: MAX_AGE_SECONDS, 503: job.patience_seconds}.get(error.status, 0)
                if time.monotonic() >= stalled_at + patience:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def _stop(self, entry: _Entry) -> None:
        if entry.task and entry.writer:
            entry.task.cancel()
            self._end(entry, entry.writer, entry.writer.cancel())

    def _end(self, entry: _Entry, writer: ResponseWriter, events: list[Json]) -> None:
        entry.response, entry.ended_at = entry.current(), time.monotonic()
        entry.writer = entry.task = None
        self._ended[writer.id] = self._unfinished.pop(writer.id)
        self._record(entry, events)

    def _record(self, entry: _Entry, events: list[Json]) -> None:
        encoded = [named_events([event]) for event in events]
        entry.events += encoded
        entry.grown.set()
        entry.grown = asyncio.Event()
        self._grow(entry, sum(map(len, encoded)))

    def _grow(self, entry: _Entry, size: int) -> None:
        entry.size += size
        self._size += size
        self.evict()


def not_found(response_id: str, param: str | None = None) -> RequestError:
    message = f"The response {response_id[:200]} does not exist, or is no longer kept."
    code = "previous_response_not_found" if param else "response_not_found"
    return RequestError(message, 404, param, code)
