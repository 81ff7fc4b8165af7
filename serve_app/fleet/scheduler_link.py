"""One ingress's calls to one engine's scheduler, and to each scheduler that replaces it."""

import asyncio
import itertools
import secrets
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ray.exceptions import RayError, RayTaskError

from actors.base import log
from actors.supervision.waiting import abandon, start_watched
from contracts.errors import RequestError
from contracts.requests import Collected, Progress
from serve_app.fleet.routing import PrefixIndex
from serve_app.fleet.streams import Stream
from serve_app.metrics import RequestMetrics

_RETRY_SECONDS = 0.25
# Fewer failures in a row are no outage: they are how the swap of a dead scheduler looks from here.
_FAILURES_TO_REPORT = 20


class LinkEvents(NamedTuple):
    progress: Callable[[], None]
    failed_call: Callable[[], None]
    change: Callable[[], None]  # `error` has appeared or gone away, or a stream is `outgrown`
    crash: Callable[[BaseException], None]


class SchedulerLink:
    """Submits, cancels and collects for all requests in batches."""

    def __init__(
        self,
        ingress: str,
        metrics: RequestMetrics,
        prefixes: PrefixIndex,
        event_interval: Callable[[], float],
        events: LinkEvents,
    ) -> None:
        self._ingress = ingress
        self._metrics = metrics
        self._prefixes = prefixes
        self._event_interval = event_interval
        self._events = events
        # Open requests by tenant: this ingress's, and those of the others.
        self.open_here: Counter[str] = Counter()
        self.open_elsewhere: Counter[str] = Counter()
        # A stream gets a new id whenever it comes here, so no token of an earlier stay is taken
        # for one of this. The random start keeps the ids apart from other ingresses'.
        self._new_ids = itertools.count(secrets.randbits(62))
        self.ids: dict[Stream, int] = {}
        self._open: dict[int, Stream] = {}
        self._unsent: dict[int, Stream] = {}
        self._unsent_prefixes: list[array] = []
        self._cancelled: list[int] = []
        self._changed = asyncio.Event()
        self._scheduler: Any = None
        self._context = 0
        # Streams that have filled the engine's context but not their own, until they are moved.
        self.outgrown: list[Stream] = []
        self._loops: list[asyncio.Task[None]] = []
        self._errors: dict[str, str] = {}  # by the name of each call that keeps failing

    @property
    def error(self) -> str | None:
        """Why calls keep failing, to a scheduler that the supervisor takes to be alive."""
        return next(iter(self._errors.values()), None)

    def open(self, stream: Stream, routing_keys: array | None) -> None:
        request_id = self.ids[stream] = next(self._new_ids)
        self._open[request_id] = self._unsent[request_id] = stream
        self.open_here[stream.submission.tenant] += 1
        stream.metrics = self._metrics
        stream.engines.append(self._metrics.replica)
        if routing_keys:
            self._prefixes.add(routing_keys)
            self._unsent_prefixes.append(routing_keys)
        self._changed.set()

    def close(self, stream: Stream) -> None:
        """Stop a request's work here, if it has any left."""
        if stream not in self.ids:
            return
        request_id = self._forget(stream)
        if not self._unsent.pop(request_id, None):
            self._cancelled.append(request_id)
            self._changed.set()

    def connect(self, scheduler: Any, context: int = 0) -> None:
        """Use this scheduler, or none for now. A new one is sent every open request."""
        if scheduler == self._scheduler:
            return
        for task in self._loops:
            abandon(task)
        self._loops, self._errors, self.open_elsewhere = [], {}, Counter()
        self._scheduler, self._unsent, self._cancelled = scheduler, dict(self._open), []
        self._prefixes.clear()
        if scheduler is not None:
            self._context = context
            self.outgrown = [stream for stream in self.ids if stream.length >= context]
            self._changed.set()
            loops = self._submit(scheduler), self._collect(scheduler)
            self._loops = [start_watched(loop, self._events.crash) for loop in loops]

    def _forget(self, stream: Stream) -> int:
        """Returns the id that it had here."""
        request_id = self.ids.pop(stream)
        del self._open[request_id]
        self.open_here[stream.submission.tenant] -= 1
        return request_id

    async def _submit(self, scheduler: Any) -> None:
        for batch in itertools.count(1):
            await self._changed.wait()
            self._changed.clear()
            streams, cancelled, prefixes = self._unsent, self._cancelled, self._unsent_prefixes
            self._unsent, self._cancelled, self._unsent_prefixes = {}, [], []
            submissions = [
                replace(
                    stream.submission,
                    id=request_id,
                    answer=stream.answer,
                    max_length=min(stream.submission.max_length, self._context),
                )
                for request_id, stream in streams.items()
            ]
            arguments = batch, submissions, cancelled, self._ingress, prefixes
            for failures in itertools.count():
                try:
                    await scheduler.submit.remote(*arguments)
                    break
                except RayTaskError as error:
                    self._fail_batch(streams, error)  # The scheduler raised, and would again.
                    break
                except RayError as error:
                    await self._before_retry("submit", error, failures)
            self._note_success("submit")

    async def _collect(self, scheduler: Any) -> None:
        received = failures = 0
        while True:
            try:
                # A retry doesn't wait for progress, so that an idle link is seen to work again.
                reply = await scheduler.collect.remote(received, not failures, self._ingress)
            except RayError as error:
                await self._before_retry("collect", error, failures)
                failures += 1
                continue
            received, failures = reply.received, 0
            self._take(reply)
            self._note_success("collect")

    def _take(self, reply: Collected) -> None:
        self._metrics.stepped(reply.step_sizes, reply.preemptions)
        if reply.drafts:
            self._metrics.drafted(reply.drafts)
        self.open_elsewhere = reply.open_elsewhere
        for routing_keys in reply.prefixes:
            self._prefixes.add(routing_keys)
        if reply.columns:
            batch = list(map(Progress._make, zip(*reply.columns, strict=True)))
            self._deliver(batch, asyncio.get_running_loop().time())
            self._events.progress()
            if self.outgrown:
                self._events.change()

    async def _before_retry(self, call: str, error: RayError, earlier_failures: int) -> None:
        """The scheduler may well be alive. If it is not, `connect` ends the retries."""
        self._events.failed_call()
        if earlier_failures == _FAILURES_TO_REPORT:
            summary = str(error).strip().rpartition("\n")[2]
            self._errors[call] = f"calls to the scheduler keep failing: {summary}"
            log.error(f"Calls to the scheduler keep failing, and are being retried.\n{error}")
            self._events.change()
        await asyncio.sleep(_RETRY_SECONDS)

    def _note_success(self, call: str) -> None:
        if self._errors.pop(call, None):
            self._events.change()

    def _fail_batch(self, streams: dict[int, Stream], error: RayTaskError) -> None:
        log.error(f"The scheduler failed to take {len(streams)} requests.\n{error}")
        for request_id, stream in streams.items():
            if request_id in self._open:
                self.close(stream)
                stream.fail(RequestError(f"The scheduler failed: {error.cause!r}", 500))

    def _deliver(self, batch: list[Progress], now: float) -> None:
        interval, metrics, tokens = self._event_interval(), self._metrics, 0
        # The tokens of a run arrive together, and share the time since the stream's last.
        counts = Counter(progress.id for progress in batch)
        gaps: dict[int, float] = {}
        for progress in batch:
            stream = self._open.get(progress.id)
            if stream is None or progress.position != len(stream.answer):
                continue  # It was cancelled, or this token has come before.
            if progress.prompt_report:
                prompt = len(stream.submission.prompt)
                metrics.opened(prompt, progress.prompt_report, now - stream.opened_at)
            elif progress.position:
                gap = (now - stream.last_at) / counts[progress.id]
                metrics.token_gap.observe(gaps.setdefault(progress.id, gap))
            if progress.token is not None:
                tokens += 1
            if progress.finish == "length" and self._context < stream.submission.max_length:
                progress = progress._replace(finish=None)
                self.outgrown.append(stream)
            stream.receive(progress, now, interval)
            if stream.finish:
                self._forget(stream)
        metrics.generated(tokens)
