"""Which waiting request runs next.

Requests are admitted in the waiting queue's order, when a slot is free and their blocks fit. There
are two exceptions. A request steps aside while a running one computes its prefix. And since a long
prefill holds its blocks for minutes, short prompts of the same priority may meanwhile overtake a
request that doesn't fit. Others also pass a request whose adapter isn't on the GPUs yet.
"""

from itertools import islice

from contracts.settings import Settings
from scheduling.queues import RequestQueues
from scheduling.request_state import Request, RunningRequest
from scheduling.shared_prefixes import choose_snapshot_points, find_pending_prefix

# These bound the time that admission takes for one step: it looks no further down the queue than
# the first, and stops once it has looked up as many blocks as the second in the prefix cache.
_MAX_CANDIDATES = 256
_MAX_LOOKUPS = 2**16


class Admission:
    def __init__(self, settings: Settings, queues: RequestQueues) -> None:
        self._queues = queues
        self._block_size = settings.block_size
        self._chunk = settings.max_num_batched_tokens
        self._lookups = 0

    def begin_step(self) -> None:
        self._lookups = 0

    def preempt_for_urgent(self) -> None:
        """Free the slots and blocks that waiting requests lack, if less urgent ones hold them.

        Call it before a step is filled, since no request that is in the step may lose its blocks.
        A request's need of blocks is known once admission has tried it, so that takes a step more.
        """
        queues, slots = self._queues, 0
        first = next(queues.waiting.values(), None)
        if not (first and queues.runs_less_urgent(first.submission.priority)):
            return
        queues.adapters.begin_pass()
        for request in list(islice(queues.waiting.values(), _MAX_CANDIDATES)):
            priority = request.submission.priority
            if not queues.runs_less_urgent(priority):
                return
            if request.submission.id in queues.blocked or request.awaits_prefix:
                continue
            if (adapter := request.submission.adapter) and not queues.adapters.claim(adapter):
                holders = queues.adapters.in_the_way_of(adapter)
                if all(running.request.submission.priority > priority for running in holders):
                    for running in holders:
                        queues.preempt(running)
                continue
            slots += 1
            while queues.runs_less_urgent(priority):
                blocks = request.needed_blocks
                if queues.free_slots >= slots and (not blocks or blocks <= self._room()):
                    break
                queues.preempt_last()

    def admit_next(self, now: float, step_tokens: int) -> RunningRequest | None:
        """Start the first request that may run. A prompt of up to `step_tokens` is short."""
        if not (self._queues.waiting and self._queues.free_slots):
            return None
        room = self._room()
        overtaken: Request | None = None
        stepped_aside: Request | None = None
        self._queues.adapters.begin_pass()
        for request in islice(self._queues.waiting.values(), _MAX_CANDIDATES):
            if request.submission.id in self._queues.blocked:
                continue
            if (adapter := request.submission.adapter) and not self._queues.adapters.claim(adapter):
                continue
            if stepped_aside and _are_alike(request, stepped_aside):
                request.pending_prefix = stepped_aside.pending_prefix
            if request.awaits_prefix:
                stepped_aside = request
                continue
            if overtaken and request.submission.priority > overtaken.submission.priority:
                return None
            if overtaken and len(request.tokens) > step_tokens:
                continue
            if self._lookups >= _MAX_LOOKUPS:
                return None
            if running := self._try_to_start(request, room, now, step_tokens):
                if overtaken:
                    running.is_long = False  # It must not queue behind the long prefill after all.
                return running
            if request.awaits_prefix:
                stepped_aside = request
                continue
            if not (overtaken or self._has_long_prefill()):
                return None
            overtaken = request
        return None

    def admit_now(self, request: Request) -> None:
        """Start a small waiting request out of turn, preempting others if it needs the room."""
        queues, now = self._queues, request.arrived
        while not (queues.free_slots and self._try_to_start(request, self._room(), now, 0)):
            queues.preempt_last()

    def _try_to_start(
        self, request: Request, room: int, now: float, step_tokens: int
    ) -> RunningRequest | None:
        """None if it needs more than `room` blocks, or if it now awaits a prefix."""
        if request.needed_blocks > room:
            return None
        queues, cache, size = self._queues, self._queues.cache, self._block_size
        reusable = request.reusable_tokens // size if queues.uses_prefix_cache(request) else 0
        self._lookups += reusable
        hit = cache.find_prefix(request.hashes.between(0, reusable))
        is_short = len(request.tokens) - hit.device_end * size <= step_tokens
        request.pending_prefix = find_pending_prefix(queues, request, hit, reusable, is_short)
        if request.pending_prefix:
            return None
        request.needed_blocks = cache.blocks_to_run(hit, len(request.tokens), self._chunk)
        if request.needed_blocks > room:
            return None
        running = queues.start(request, hit, now)
        if cache.state_rules and queues.uses_prefix_cache(request):
            choose_snapshot_points(running, hit, queues.waiting.values(), cache.state_rules)
        return running

    def _room(self) -> int:
        """The blocks that a newcomer may count on."""
        cache, all_running = self._queues.cache, self._queues.running.values()
        # Each running request is left a block in each group, or it would soon preempt the newcomer.
        room = cache.pool.available - len(all_running) * len(cache.rules)
        if cache.frees_blocks:
            # Window groups take their blocks chunk by chunk, so prompts under way will need more.
            for running in all_running:
                tokens = len(running.request.tokens)
                if tokens > running.tables.capacity + 1:
                    room -= running.tables.blocks_to_come(tokens, self._chunk)
        if cache.state_rules:
            states = (running.tables.state for running in all_running)
            room -= sum(state.blocks_to_come for state in states if state)
        return room

    def _has_long_prefill(self) -> bool:
        return any(running.is_long_prefill for running in self._queues.running.values())


def _are_alike(one: Request, other: Request) -> bool:
    """Whether they are choices of one prompt, for which a lookup would find the same."""
    return one.hashes is other.hashes and one.reusable_tokens == other.reusable_tokens
