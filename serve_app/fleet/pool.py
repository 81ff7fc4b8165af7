"""The engines of one version of one model. Any of them can carry on another's streams."""

import asyncio
import hashlib
import itertools
import random
import time
from array import array
from collections import Counter

from contracts.errors import RequestError
from contracts.requests import DEFAULT_TENANT, Submission
from serve_app.fleet.engine_link import EngineLink, Home
from serve_app.fleet.handover import Condition, Fate, destinations, fate
from serve_app.fleet.reports import EngineReport
from serve_app.fleet.routing import Candidate, choose, routing_keys
from serve_app.fleet.streams import Stream
from serve_app.text.model_text import Text

_BAN_SECONDS = 600.0
# A request takes a while from being given this pool to opening its streams.
_PREPARATION_SECONDS = 2.0


class EnginePool:
    def __init__(self, first: EngineLink, text: asyncio.Future[Text], home: Home) -> None:
        report = first.report
        assert report.model
        self.settings, self.model, self.text = report.settings, report.model, text
        self.names = self.settings.names
        self.context = first.context  # the shortest of its engines', were none of them shrunk
        self.request_ids = itertools.count()
        # With one seed for all ingresses, requests to two of them would get the same samples.
        seed = self.settings.seed
        self.seeds = random.Random(None if seed is None else seed + (home.rank << 64))
        self.links = [first]
        self.refusal: str | None = None  # why it will never take a request again
        self.chosen_at = -_PREPARATION_SECONDS  # when a request was last given this pool
        self._home = home
        self._weights = report.view.weight_checksums
        self._unplaced: dict[Stream, float] = {}  # waiting for an engine, and since when
        self._last_placed: tuple[Submission, EngineLink] | None = None

    # For the routes.

    @property
    def state(self) -> str:
        """That of its best engine."""
        if not self.links:
            return "recovering"
        return min(self.links, key=lambda link: link.condition).state

    async def read_text(self) -> Text:
        return await asyncio.shield(self.text)  # A request that is cancelled mustn't cancel it.

    def admit(self, prompts: list[array], count: int, tenant: str = DEFAULT_TENANT) -> None:
        """Refuse `count` new requests for these prompts, or let them in."""
        links = self._usable()
        if self.refusal:
            raise RequestError(self.refusal, 503)
        if links and all(link.condition is Condition.FAILED for link in links):
            raise RequestError(links[0].unavailable_reason() or "", 503)
        if error := self._shortage(max(map(len, prompts))):
            raise error
        each = self.settings.max_open_requests
        room = each * max(1, len(links))
        if count > (most := max(room, each * self.settings.data_parallel_size)):
            message = f"This request has {count} choices, and even an empty queue holds {most}."
            raise RequestError(f"{message} Split it up.", param="n")
        is_full = len(self._unplaced) + sum(link.open_requests for link in links) + count > room
        if is_full and not self._is_within_share(tenant, count, room):
            raise RequestError("The queue is full. Try again shortly.", 429, code="queue_full")
        banned = self._home.banned
        if banned and any(banned.get(self._fingerprint(p), 0) > time.time() for p in prompts):
            message = "This prompt brought down workers a moment ago, and is refused for now."
            raise RequestError(message, 422, code="request_faulted")

    def ban(self, prompt: array) -> None:
        self._home.banned[self._fingerprint(prompt)] = time.time() + _BAN_SECONDS
        self._home.on_change()

    def open(self, stream: Stream) -> None:
        stream.opened_at = asyncio.get_running_loop().time()
        self._place(stream)

    def close(self, stream: Stream) -> None:
        """Stop a request's work, if it has any left."""
        self._unplaced.pop(stream, None)
        for link in self.links:
            link.scheduler.close(stream)

    # For the fleet.

    @property
    def open_requests(self) -> int:
        return len(self._unplaced) + sum(len(link.scheduler.ids) for link in self.links)

    @property
    def streams(self) -> list[Stream]:
        return [*self._unplaced, *(stream for link in self.links for stream in link.scheduler.ids)]

    def matches(self, report: EngineReport) -> bool:
        """Whether that engine gives the same answers. Weights are compared where shards agree."""
        theirs = report.view.weight_checksums
        same_weights = all(theirs.get(key, ours) == ours for key, ours in self._weights.items())
        return (report.settings, report.model) == (self.settings, self.model) and same_weights

    def add(self, link: EngineLink) -> None:
        self.links.append(link)
        self._update_context()

    def remove(self, link: EngineLink) -> list[Stream]:
        """Returns the streams that it leaves behind, which the next `review` places."""
        link.release()
        self.links.remove(link)
        orphans = list(link.scheduler.ids)
        self._unplaced |= dict.fromkeys(orphans, time.monotonic())
        return orphans

    def review(self) -> None:
        """Move streams to better engines, and let go of leaving engines that have none."""
        self._update_context()
        for link in self.links:
            while link.scheduler.outgrown:
                link.scheduler.close(stream := link.scheduler.outgrown.pop())
                self._place(stream)
            if link.condition > Condition.SWAPPING:
                self._review_streams_on(link)
        for stream in list(self._unplaced):
            self._place(stream)
        has_others = any(not link.report.is_leaving for link in self.links)
        is_quiet = self.refusal or time.monotonic() - self.chosen_at > _PREPARATION_SECONDS
        for link in self._usable():
            if link.report.is_leaving and not link.scheduler.ids and (has_others or is_quiet):
                link.release()

    def fail_all(self, error: RequestError) -> None:
        for stream in self.streams:
            self._fail(stream, error)

    def _usable(self) -> list[EngineLink]:
        return [link for link in self.links if not link.is_released]

    def _update_context(self) -> None:
        """Shrinking leaves it, so that no answer is cut short as if it had reached its limit."""
        whole = [link.context for link in self.links if not link.is_shrunk]
        shrunk = [link.context for link in self.links if link.is_shrunk]
        self.context = min(whole) if whole else max([self.context, *shrunk])

    def _shortage(self, tokens: int) -> RequestError | None:
        """The error for a request this long, if only the loss of GPUs has left it no room."""
        link = max(self._usable(), key=lambda link: link.context, default=None)
        if link is None or not link.is_shrunk or link.context > tokens:
            return None
        message = (
            f"The engine is running on {link.report.topology.gpus} of its {self.settings.ranks} "
            f"GPUs, which shortens its context to {link.context} tokens. This request has "
            f"{tokens}, and needs more. Shorten it, or try again once the GPUs are back."
        )
        return RequestError(message, 503, code="context_shrunk")

    def _is_within_share(self, tenant: str, count: int, room: int) -> bool:
        """The room is divided evenly among the tenants that have requests open.

        Nobody is thrown out to make way, so the queue is over its limit until the others drain.
        """
        held = Counter(stream.submission.tenant for stream in self._unplaced)
        held[tenant] += count
        for link in self._usable():
            held += link.scheduler.open_here + link.scheduler.open_elsewhere
        return held[tenant] * len(held) <= room

    def _conditions_for(self, stream: Stream) -> dict[EngineLink, Condition]:
        """Of the engines that it fits. Those on unlike GPUs may have unlike contexts."""
        return {link: link.condition for link in self._usable() if link.has_room_for(stream)}

    def _review_streams_on(self, link: EngineLink) -> None:
        for stream in list(link.scheduler.ids):
            best = min(self._conditions_for(stream).values(), default=link.condition)
            match fate(link.condition, best):
                case Fate.MOVE:
                    link.scheduler.close(stream)
                    self._place(stream)
                case Fate.FAIL:
                    self._fail(stream, RequestError(link.unavailable_reason() or "", 503))

    def _place(self, stream: Stream) -> None:
        links, submission = destinations(self._conditions_for(stream)), stream.submission
        if not links:
            self._wait(stream)
            return
        self._unplaced.pop(stream, None)
        # The choices of one prompt come one after another, and share their KV on one engine.
        if self._last_placed and submission.has_siblings:
            sibling, link = self._last_placed
            if sibling.prompt is submission.prompt and link in links:
                link.scheduler.open(stream, None)
                return
        keys = routing_keys(submission.prompt, submission.prefix_salt)
        link = links[choose([Candidate(link.open_requests, link.prefixes) for link in links], keys)]
        link.scheduler.open(stream, keys)
        self._last_placed = submission, link

    def _wait(self, stream: Stream) -> None:
        now, seconds = time.monotonic(), self.settings.recovery_timeout
        if error := self._shortage(stream.length):
            self._fail(stream, error)
        elif now - self._unplaced.setdefault(stream, now) > seconds:
            message = f"The engine was lost, and no other took its place within {seconds:g} s."
            self._fail(stream, RequestError(message, 503))

    def _fail(self, stream: Stream, error: RequestError) -> None:
        self.close(stream)
        stream.fail(error)

    def _fingerprint(self, prompt: array) -> bytes:
        return hashlib.sha256(prompt).digest() + self.names[0].encode()
