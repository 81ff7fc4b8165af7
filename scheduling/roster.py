"""Who waits and who runs, and the blocks that each running request holds."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice

from contracts.requests import Opening, Submission
from kv.blocks import BlockPool
from scheduling.request import Request, Seat

# A newcomer waits for a prefix that another request is computing, if it saves this many blocks.
_WORTH_WAITING = 4
_MOST_PASSED = 256


class Roster:
    def __init__(self, pool: BlockPool, block_size: int, slots: int, prefix_caching: bool) -> None:
        self.pool = pool
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Seat] = {}  # in order of admission
        self.preemptions = 0
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._free_slots = list(reversed(range(slots)))

    def add(self, submission: Submission, now: float = 0.0) -> None:
        self.waiting[submission.id] = Request(submission, self._block_size, now)

    def submissions(self) -> Iterator[Submission]:
        yield from (seat.request.submission for seat in self.running.values())
        yield from (request.submission for request in self.waiting.values())

    def is_open(self, request: Request) -> bool:
        return request.seat is not None or request.submission.id in self.waiting

    def remove(self, request_id: int) -> None:
        if seat := self.running.get(request_id):
            self._vacate(seat)
        self.waiting.pop(request_id, None)

    def admit(self, now: float, few_tokens: int) -> Seat | None:
        """Seat the first in line, if it fits. Those who await a prefix are passed.

        Long prefills hold their blocks for minutes. Until they end, a request with `few_tokens`
        may also pass one that doesn't fit.
        """
        size, passing = self._block_size, False
        for request in islice(self.waiting.values(), _MOST_PASSED if self._free_slots else 0):
            if request.awaits_prefix or (passing and len(request.tokens) > few_tokens):
                continue
            if self._fits(request):
                reusable = request.reusable_tokens // size if self._caches(request) else 0
                blocks = self.pool.match(request.hashes.between(0, reusable))
                is_brief = len(request.tokens) - len(blocks) * size <= few_tokens
                request.awaited = self._coming(request, range(len(blocks), reusable), is_brief)
                if request.awaited:
                    continue
                missing = -(-len(request.tokens) // size) - len(blocks)
                request.needed_blocks = missing + self.pool.count_idle(blocks)
                if self._fits(request):
                    on_host = self.pool.host.match(request.hashes.between(len(blocks), reusable))
                    seat = self._seat(request, blocks, on_host, missing, now)
                    seat.is_long = False if passing else None
                    return seat
            passing = passing or any(seat.is_long_prefill for seat in self.running.values())
            if not passing:
                return None
        return None

    def grow(self, seat: Seat) -> bool:
        """Give a seat one more block, preempting the newest. False if it was the newest itself."""
        while not self.pool.available:
            newest = next(reversed(self.running.values()))
            self.preempt(newest)
            if newest is seat:
                return False
        seat.blocks.append(self.pool.allocate())
        return True

    def preempt(self, seat: Seat) -> None:
        self._vacate(seat)
        self.waiting[seat.request.submission.id] = seat.request
        self.waiting.move_to_end(seat.request.submission.id, last=False)
        self.preemptions += 1

    def advance(self, seat: Seat, computed: int) -> None:
        """Record committed tokens, and cache the blocks that they fill."""
        size = self._block_size
        if computed // size > seat.computed // size and self._caches(seat.request):
            for index in range(seat.computed // size, computed // size):
                self.pool.publish(seat.blocks[index], seat.request.hashes[index])
        seat.computed = computed

    def sealed_blocks(self) -> Iterator[int]:
        """The full, committed blocks that anyone may read again. Some come twice."""
        yield from self.pool.cached
        for seat in self.running.values():
            yield from seat.blocks[: seat.computed // self._block_size]

    def rewind(self, kv_intact: bool) -> None:
        """Fall back to what a new group can trust: full blocks, or nothing."""
        self.pool.host.forget()
        if not kv_intact:
            for seat in reversed(list(self.running.values())):
                self.preempt(seat)
            self.pool.forget()
        for seat in self.running.values():
            seat.planned = seat.computed = seat.computed - seat.computed % self._block_size
            seat.announced, seat.is_long = 0, None

    def _caches(self, request: Request) -> bool:
        # With prefix caching off, each request has a salt of its own, so only it finds its blocks.
        return self._prefix_caching or request.submission.has_siblings or self.pool.host.size > 0

    def _fits(self, request: Request) -> bool:
        # A spare block for each running request, or the newcomer would soon be preempted.
        return self.pool.available >= request.needed_blocks + len(self.running)

    def _coming(self, request: Request, wanted: range, is_brief: bool) -> tuple[Seat, int] | None:
        """Who is about to cache enough of these blocks of `request`, and up to what position."""
        size, enough = self._block_size, 1 if request.submission.has_siblings else _WORTH_WAITING
        if len(wanted) < enough:
            return None
        index, ours = wanted[enough - 1], request.hashes
        for seat in self.running.values():
            if is_brief and seat.is_long:
                continue  # its turn may be minutes away
            known, theirs = len(seat.request.tokens), seat.request.hashes
            if seat.computed < (index + 1) * size <= known and theirs[index] == ours[index]:
                both = range(min(wanted.stop, known // size))
                alike = bisect.bisect_left(both, True, key=lambda n: theirs[n] != ours[n])
                return seat, alike * size
        return None

    def _seat(
        self, request: Request, cached: list[int], on_host: list[bytes], missing: int, now: float
    ) -> Seat:
        request.needed_blocks = 0
        self.pool.share(cached)
        places = self.pool.host.hold(on_host)
        new = [self.pool.allocate() for _ in range(missing)]
        self.pool.host.restore(places, new)
        # Like any other work, the copies from the host count once their step commits.
        computed = len(cached) * self._block_size
        found = computed + len(on_host) * self._block_size
        if request.opening is None:
            request.opening = Opening(found, now - request.arrived, [])
        request.seat = Seat(request, self._free_slots.pop(), cached + new, computed, found)
        self.running[request.submission.id] = request.seat
        del self.waiting[request.submission.id]
        return request.seat

    def _vacate(self, seat: Seat) -> None:
        # Steps in flight may still write these blocks, but a later owner's steps run after them.
        self.pool.release(seat.blocks)
        self._free_slots.append(seat.slot)
        seat.request.seat = None
        del self.running[seat.request.submission.id]
