"""Who waits and who runs, and the blocks that each running request holds."""

from collections import OrderedDict
from collections.abc import Iterator

from contracts.requests import Submission
from kv.blocks import BlockPool
from scheduling.request import Request, Seat

# A newcomer waits for a prefix that another request is computing, if it saves this many blocks.
_WORTH_WAITING = 4


class Roster:
    def __init__(self, blocks: int, block_size: int, slots: int, prefix_caching: bool) -> None:
        self.pool = BlockPool(blocks)
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, Seat] = {}  # in order of admission
        self.preemptions = 0
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._free_slots = list(reversed(range(slots)))

    def add(self, submission: Submission) -> None:
        self.waiting[submission.id] = Request(submission, self._block_size)

    def is_open(self, request: Request) -> bool:
        return request.seat is not None or request.submission.id in self.waiting

    def remove(self, request_id: int) -> None:
        if seat := self.running.get(request_id):
            self._vacate(seat)
        self.waiting.pop(request_id, None)

    def admit(self) -> Seat | None:
        """Seat the first in line, if all its known tokens fit. Nobody jumps the queue."""
        if not self.waiting or not self._free_slots:
            return None
        request, size = next(iter(self.waiting.values())), self._block_size
        # The last token is always computed, for its logits. So no shared block is ever written.
        reusable = (len(request.tokens) - 1) // size if self._prefix_caching else 0
        blocks = self.pool.match(request.hashes.first(reusable))
        missing = -(-len(request.tokens) // size) - len(blocks)
        # A spare block for each running request, or the newcomer would soon be preempted.
        if self.pool.available_after_sharing(blocks) < missing + len(self.running):
            return None
        if (later := len(blocks) + _WORTH_WAITING - 1) < reusable and self._coming(request, later):
            return None
        found = len(blocks) * size
        self.pool.share(blocks)
        blocks += [self.pool.allocate() for _ in range(missing)]
        if request.cached_tokens is None:
            request.cached_tokens = min(found, len(request.submission.prompt))
        request.seat = Seat(request, self._free_slots.pop(), blocks, found, found)
        self.running[request.submission.id] = request.seat
        del self.waiting[request.submission.id]
        return request.seat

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
        if self._prefix_caching and computed // size > seat.computed // size:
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
        if not kv_intact:
            for seat in reversed(list(self.running.values())):
                self.preempt(seat)
            self.pool.forget()
        for seat in self.running.values():
            seat.planned = seat.computed = seat.computed - seat.computed % self._block_size
            seat.announced = 0

    def _coming(self, request: Request, index: int) -> bool:
        """Whether a running request is about to put this block of `request` in the cache."""
        end = (index + 1) * self._block_size
        return any(
            seat.computed < end <= len(seat.request.tokens)
            and seat.request.hashes[index] == request.hashes[index]
            for seat in self.running.values()
        )

    def _vacate(self, seat: Seat) -> None:
        # Steps in flight may still write these blocks, but a later owner's steps run after them.
        self.pool.release(seat.blocks)
        self._free_slots.append(seat.slot)
        seat.request.seat = None
        del self.running[seat.request.submission.id]
