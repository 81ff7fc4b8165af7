"""The waiting and the running requests, and the moves between the two."""

from collections.abc import Iterable, Iterator
from itertools import chain

from contracts.requests import PromptReport, Submission
from contracts.settings import Settings
from kv.hashes import BlockHashes
from kv.prefix_cache import KvCache, PrefixHit
from scheduling.adapter_slots import AdapterSlots
from scheduling.request_state import Request, RunningRequest
from scheduling.waiting_queue import WaitingQueue


class RequestQueues:
    def __init__(self, settings: Settings, cache: KvCache) -> None:
        self.cache = cache
        self.pool = cache.pool
        self.waiting = WaitingQueue()
        self.running: dict[int, RunningRequest] = {}  # by priority, then in order of admission
        self.blocked: set[int] = set()  # the ids of waiting requests that admission must pass over
        self.adapters = AdapterSlots(settings.max_loras, self.running.values())
        self.preemptions = 0
        self._block_size = settings.block_size
        self._prefix_caching = settings.enable_prefix_caching
        self._free_slots = list(reversed(range(settings.max_num_seqs)))
        self._last_prompt: tuple[Submission, BlockHashes] | None = None

    @property
    def free_slots(self) -> int:
        return len(self._free_slots)

    def add(self, submission: Submission, now: float = 0.0) -> None:
        self.waiting.append(Request(submission, self._prompt_hashes(submission), now))

    def is_open(self, request: Request) -> bool:
        return request.running is not None or request.submission.id in self.waiting

    def uses_prefix_cache(self, request: Request) -> bool:
        # The choices of one prompt share their KV through the prefix cache, and the host tier
        # depends on it too. With prefix caching off, each prompt has a salt of its own, so nobody
        # else finds its blocks.
        return self._prefix_caching or request.submission.has_siblings or self.pool.host.size > 0

    def remove(self, request_id: int) -> None:
        if running := self.running.get(request_id):
            self._release(running)
            self._stop(running)
        self.waiting.discard(request_id)

    def start(self, request: Request, hit: PrefixHit, now: float) -> RunningRequest:
        """Give a waiting request a slot and its first blocks. The pool must have them."""
        tables = self.cache.open_tables(hit, len(request.tokens))
        # Like any other work, the copies from the host count only once their step commits.
        computed, found = hit.device_end * self._block_size, hit.end * self._block_size
        if request.prompt_report is None:
            request.prompt_report = PromptReport(found, now - request.arrived, [])
        slot = self._free_slots.pop()
        running = RunningRequest(request, slot, tables, computed, planned=found, resumed_at=found)
        running.sealed_end = hit.sealed * self._block_size
        if adapter := request.submission.adapter:
            running.adapter_slot = self.adapters.use(adapter)
        request.running, request.needed_blocks = running, 0
        self._add_in_order(running)
        self.waiting.take(request)
        return running

    def _add_in_order(self, running: RunningRequest) -> None:
        submission, less_urgent = running.request.submission, []
        while self.runs_less_urgent(submission.priority):
            less_urgent.append(self.running.popitem())
        self.running[submission.id] = running
        self.running.update(reversed(less_urgent))

    def runs_less_urgent(self, priority: int) -> bool:
        """Whether some running request is less urgent than this."""
        last = next(reversed(self.running.values()), None)
        return last is not None and last.request.submission.priority > priority

    def grow(self, running: RunningRequest) -> bool:
        """Get it blocks for one more token, preempting if need be. False if it has to wait."""
        tables, tokens = running.tables, running.reach(1)
        missing = tables.blocks_missing(tokens)
        while self.pool.available < missing or self._lacks_room_for_snapshot(missing):
            if running.drafts_in_flight:
                return False  # If they are rejected, it needs no more.
            if tables.has_blocks_behind(running.planned // self._block_size):
                return False  # Its own steps in flight are about to free some.
            if tables.state and tables.state.is_replacing_snapshot:
                return False
            self.preempt_last()
            if not running.is_live:
                return False
        tables.extend(tokens)
        return True

    def _lacks_room_for_snapshot(self, taken: int) -> bool:
        """Whether answers that take so many more blocks would leave no request able to take one.

        Snapshots would then stop, and a fault would have ever more to repeat.
        """
        rules = self.cache.state_rules
        if not rules or self.pool.available - taken >= rules.blocks or len(self.running) == 1:
            return False
        states = (running.tables.state for running in self.running.values())
        return not any(state and state.is_replacing_snapshot for state in states)

    def preempt_last(self) -> None:
        """Preempt the newest of the least urgent."""
        self.preempt(next(reversed(self.running.values())))

    def preempt(self, running: RunningRequest) -> None:
        """Take its blocks, and put it before all the waiting requests of its priority."""
        self._release(running)
        self._requeue(running)

    def _release(self, running: RunningRequest) -> None:
        """Its last snapshot stays cached, for its own return or a conversation's next turn."""
        request, state = running.request, running.tables.state
        if state and self.uses_prefix_cache(request):
            state.publish(range(running.computed + 1), request.hashes)
        running.tables.release_all()

    def _requeue(self, running: RunningRequest) -> None:
        self._stop(running)
        self.waiting.prepend(running.request)
        self.preemptions += 1

    def advance(self, requests: list[RunningRequest], ends: Iterable[int]) -> None:
        """Record that a step has computed each of these requests up to its end."""
        size = self._block_size
        for running, end in zip(requests, ends, strict=True):
            if running.is_live and end // size > running.computed // size:
                self._seal(running, running.computed // size, end // size)
            running.computed = end

    def _seal(self, running: RunningRequest, sealed_before: int, sealed: int) -> None:
        """Cache the blocks that have just been filled, and free those that fall behind a window."""
        request = running.request
        if self.uses_prefix_cache(request):
            running.tables.publish(sealed_before, request.hashes.between(sealed_before, sealed))
        if state := running.tables.state:
            computed = sealed * self._block_size
            if self.uses_prefix_cache(request) and running.computed < len(
                request.submission.prompt
            ):
                in_prompt = min(computed + 1, len(request.submission.prompt))
                state.publish(range(running.computed + 1, in_prompt), request.hashes)
            state.release_replaced(computed)
        if self.cache.frees_blocks:
            # A fault rewinds it to the end of its sealed blocks, so windows are counted from there.
            running.tables.release_behind(sealed)

    def sealed_blocks(self) -> Iterator[int]:
        """The full, committed blocks that anyone may read again. Some come twice."""
        held = []
        for running in self.running.values():
            held.append(running.tables.sealed_blocks(self._sealed_end(running) // self._block_size))
            if running.tables.state:
                held.append(running.tables.state.sealed_blocks(running.computed))
        return chain(self.pool.cached, *held)

    def _sealed_end(self, running: RunningRequest) -> int:
        sealed_end = running.computed - running.computed % self._block_size
        if running.computed < running.resumed_at:
            return sealed_end  # The blocks from the host have yet to arrive.
        return max(sealed_end, running.sealed_end)

    def rewind(self, kv_intact: bool) -> None:
        """Fall back to what new workers can trust: the sealed blocks, or nothing."""
        self.pool.host.forget()
        if not kv_intact:
            self.pool.clear()
            self.adapters.forget()
        for running in reversed(list(self.running.values())):
            if not kv_intact:
                self._requeue(running)
            elif running.computed < running.resumed_at:
                # It was waiting for blocks from the host, and must be looked up again without them.
                self.preempt(running)
            else:
                self._rewind_request(running)

    def _rewind_request(self, running: RunningRequest) -> None:
        position = running.sealed_end = self._sealed_end(running)
        if running.tables.state:
            position = running.tables.state.rewind(running.computed)
        running.computed = running.planned = position
        running.last_step, running.drafts_in_flight = -1, 0
        running.is_announced, running.embedded = False, None
        running.tables.forget_announcements()
        running.is_long = None
        if not running.tables.can_resume_at(position // self._block_size):
            # The window at its snapshot has been released, though the prefix cache may have it.
            self.preempt(running)

    def _prompt_hashes(self, submission: Submission) -> BlockHashes:
        """The choices of one prompt arrive one after another, and it is hashed once for all."""
        if submission.has_siblings and self._last_prompt:
            last, hashes = self._last_prompt
            same_prompt = last.prompt is submission.prompt or last.prompt == submission.prompt
            same_prompt = same_prompt and last.images == submission.images
            if same_prompt and last.prefix_salt == submission.prefix_salt:
                return hashes
        hashes = BlockHashes(
            submission.prompt, self._block_size, submission.prefix_salt, submission.images
        )
        if submission.has_siblings:
            self._last_prompt = submission, hashes
        return hashes

    def _stop(self, running: RunningRequest) -> None:
        self._free_slots.append(running.slot)
        running.is_live = False
        running.request.running = None
        del self.running[running.request.submission.id]
