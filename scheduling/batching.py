"""What goes into a step: which decodes, and how much of which prompts."""

import heapq
from collections.abc import Iterable
from itertools import islice

from contracts.arithmetic import ceil_div
from contracts.settings import Settings
from contracts.steps import StepCost
from scheduling.admission import Admission
from scheduling.images import fit_images, keep_images_whole, tower_seconds
from scheduling.micro_batches import due, longest_waiting, next_out
from scheduling.queues import RequestQueues
from scheduling.recovery.blame import is_suspect
from scheduling.request_state import Request, RunningRequest
from scheduling.snapshots import cut_chunk
from scheduling.step_builder import Step
from scheduling.timing import STEP_SECONDS, StepClock

# A step's first prompt gets this many tokens, however slow the device is.
_SMALLEST_CHUNK = 16
# Sparse attention reads every key to choose among them, however small the chunk is.
_SMALLEST_SPARSE_CHUNK = 1024
# A prompt is long if it takes more steps than this.
_LONG_PROMPT_STEPS = 4
# Beside decodes, a step is filled to a multiple of this size that clears the backlog in about
# this many steps.
MIXED_TOKENS = 512
BACKLOG_STEPS = 48
_MOST_FREE_TOKENS = 2048  # Beyond this even experts are bound by their products.


class Batcher:
    """Fills a step with up to `budget` tokens, and admits waiting requests while there is room."""

    def __init__(self, settings: Settings, queues: RequestQueues, clock: StepClock) -> None:
        self._settings = settings
        self._queues = queues
        self._clock = clock
        self._admission = Admission(settings, queues)
        self._long_prompts_turn = False
        self._decode_turn = 0

    def fill(self, step: Step, budget: int, now: float, paused: Request | None) -> None:
        """`paused` is a running request that must be left out."""
        self._admission.preempt_for_urgent()
        if self._settings.enable_chunked_prefill:
            self._add_decodes(step, budget, paused)
            self._add_prompts(step, budget, now, paused)
        else:
            self._add_prompts(step, budget, now, paused)
            if not step.requests and not self._has_admitted_suspect(paused):
                self._add_decodes(step, budget, paused)
        is_pipeline = self._settings.pipeline_parallel_size > 1
        if is_pipeline and not step.requests and not self._has_admitted_suspect(paused):
            self._add_decodes(step, budget, paused, may_stall=True)

    def fill_alone(self, step: Step, running: RunningRequest, budget: int) -> None:
        """Fill the step with one request's work."""
        if running.unplanned > 1:
            self._add_chunk(step, running, budget)
        elif self._ready_to_decode([running], paused=None) and self._prepare_decode(step, running):
            step.add_decodes([running])

    def _has_admitted_suspect(self, paused: Request | None) -> bool:
        """It must run alone, even if all that is left of its prompt would pass for a decode."""
        requests = (running.request for running in self._queues.running.values())
        return any(is_suspect(request) and request is not paused for request in requests)

    def _add_decodes(
        self, step: Step, budget: int, paused: Request | None, may_stall: bool = False
    ) -> None:
        """With `may_stall`, a pipeline's first stage may have to wait for their tokens."""
        all_running, stages = self._queues.running.values(), self._settings.pipeline_parallel_size
        ready = self._ready_to_decode(all_running, paused)
        # Each pipeline stage needs a batch of its own to work on.
        limit = ceil_div(len(all_running), stages)
        if stages > 1:
            ready = next_out(ready) if may_stall else due(ready, step.plan.sequence, stages)
        if limit > budget:
            ready = self._take_turns(ready, budget)
        elif len(ready) > limit:
            ready = longest_waiting(ready, limit)
        decodes = []
        for running in ready:
            if not running.is_live:
                break  # It was preempted for an older one, and so were all that follow it.
            position = running.planned + running.drafts_in_flight
            within_tables = position < running.tables.announced_tokens
            if within_tables or self._prepare_decode(step, running):
                decodes.append(running)
        if decodes:
            step.add_decodes(decodes)
        elif not all(running.is_live for running in ready):
            # Those that were chosen have been preempted, which leaves room for the others.
            self._add_decodes(step, budget, paused, may_stall)

    def _ready_to_decode(
        self, candidates: Iterable[RunningRequest], paused: Request | None
    ) -> list[RunningRequest]:
        # The token that a step in flight will sample can be fed straight to a later step, but not
        # if it ends the answer.
        ready = []
        for running in candidates:
            request, position = running.request, running.planned
            unplanned = len(request.tokens) - position
            if unplanned > 1 or request is paused:
                continue
            if unplanned == 1 or position + 1 < request.submission.max_length:
                ready.append(running)
        return ready

    def _take_turns(self, ready: list[RunningRequest], budget: int) -> list[RunningRequest]:
        """When more run than a step can hold, those that have waited longest decode next.

        That happens when running out of memory has cut the budget. Half of it is left for prompts
        under way, since the requests that the fault rewound are among them.
        """
        if any(running.unplanned > 1 for running in self._queues.running.values()):
            budget = ceil_div(budget, 2)
        turns_before = self._decode_turn
        for running in heapq.nsmallest(budget, ready, key=lambda running: running.last_turn):
            self._decode_turn += 1  # With ties, the oldest requests would get more turns.
            running.last_turn = self._decode_turn
        return [running for running in ready if running.last_turn > turns_before]

    def _prepare_decode(self, step: Step, running: RunningRequest) -> bool:
        """Find and announce blocks for its next token. False if it can't be in this step."""
        if not step.can_announce(running):
            return False
        if running.reach(1) > running.tables.capacity and not self._queues.grow(running):
            return False
        step.announce(running, running.reach(1))
        return True

    def _add_prompts(self, step: Step, budget: int, now: float, paused: Request | None) -> None:
        """Long prompts take turns with all the others, step by step, so neither kind waits long."""
        prompts = [
            running
            for running in self._queues.running.values()
            if len(running.request.tokens) - running.planned > 1 and running.request is not paused
        ]
        if not prompts and not self._queues.waiting:
            self._long_prompts_turn = False
            return
        if step.requests:
            budget = min(budget, self._mixed_step_tokens(step))
        long = [running for running in prompts if self._is_long(running)]
        short = [running for running in prompts if not running.is_long]
        is_long_turn = bool(long) and self._long_prompts_turn
        admitted: list[RunningRequest] = []
        if not is_long_turn and self._add_chunks(step, short, budget):
            admitted = self._admit(step, budget, now)
        self._long_prompts_turn = len(step.requests) > step.plan.decodes
        # A suspect must run alone from the moment that it is admitted.
        if not self._long_prompts_turn and not any(is_suspect(new.request) for new in admitted):
            self._add_chunks(step, long + [new for new in admitted if new.is_long], budget)

    def _admit(self, step: Step, budget: int, now: float) -> list[RunningRequest]:
        """Admit requests until the step is full, and add those that have short prompts to it."""
        admitted: list[RunningRequest] = []
        in_time = self._clock.tokens_within(STEP_SECONDS, 0)
        step_tokens = min(in_time, self._settings.max_num_batched_tokens)
        self._admission.begin_step()
        while len(step.plan.tokens) < budget:
            running = self._admission.admit_next(now, step_tokens)
            if running is None:
                break
            admitted.append(running)
            if is_suspect(running.request):
                break
            if not self._is_long(running) and not self._add_chunk(step, running, budget):
                break
        return admitted

    def _add_chunks(self, step: Step, prompts: list[RunningRequest], budget: int) -> bool:
        """Add prompts in order, until one doesn't fit whole. True if all of them did."""
        for running in prompts:  # noqa: SIM110 (the calls have effects, which `all` would hide)
            if not self._add_chunk(step, running, budget):
                return False
        return True

    def _add_chunk(self, step: Step, running: RunningRequest, budget: int) -> bool:
        """Add as much of a prompt as fits. True if that was all, or all up to a snapshot."""
        if not step.can_announce(running):
            return False
        plan, clock = step.plan, self._clock
        seconds_left = STEP_SECONDS - clock.predict(len(plan.tokens), step.pairs, step.scored)
        if plan.images:
            seconds_left -= tower_seconds(plan, clock)
        attention_cost = running.sparse_cost if running.is_sparse else 1.0
        is_scoring = running.request.is_scoring
        in_time = clock.tokens_within(seconds_left, running.planned, attention_cost, is_scoring)
        least = 0
        if len(step.requests) == plan.decodes:
            least = _SMALLEST_SPARSE_CHUNK if running.is_sparse else _SMALLEST_CHUNK
        count = min(running.unplanned, budget - len(plan.tokens), max(in_time, least))
        if running.request.submission.images and count > 0:
            count = fit_images(running, count, seconds_left, least, clock)
        if running.planned + count > running.tables.capacity:
            count = keep_images_whole(running, self._take_blocks(running, count))
            step.lacks_blocks = step.lacks_blocks or count == 0
        if count <= 0:
            return running.unplanned == 0
        state = running.tables.state
        taken = cut_chunk(running, state, count) if state else count
        step.add_chunk(running, taken)
        return running.unplanned == 0 or (
            taken < count and running.planned in running.snapshot_points
        )

    def _take_blocks(self, running: RunningRequest, count: int) -> int:
        """Give its window groups blocks for up to `count` more tokens, and say for how many.

        A prompt preempts nobody for them, and leaves the others a block in each group.
        """
        cache, tables = self._queues.cache, running.tables
        spare = (len(self._queues.running) - 1) * len(cache.rules)
        reach = tables.capacity_with(max(0, cache.pool.available - spare))
        end = min(running.planned + count, reach)
        tables.extend(end)
        return end - running.planned

    def _mixed_step_tokens(self, step: Step) -> int:
        """Decodes leave the matrix units idle, so small chunks of prompts come nearly free.

        Larger ones do where decodes are slow beside prompts, as a mixture of experts' are, and
        where the host takes longer to launch a step than the GPU to run it.
        """
        decodes, like_decodes = len(step.requests), self._clock.prompt_tokens_like_decodes()
        nearly_free = min(like_decodes // MIXED_TOKENS * MIXED_TOKENS, _MOST_FREE_TOKENS)
        wanted = max(nearly_free, 2 * decodes, self._backlog() // BACKLOG_STEPS)
        return ceil_div(wanted, MIXED_TOKENS) * MIXED_TOKENS

    def _backlog(self) -> int:
        """Roughly, the prompt tokens that could be computed now."""
        waiting = islice(self._queues.waiting.values(), self._queues.free_slots)
        unplanned = (len(r.request.tokens) - r.planned for r in self._queues.running.values())
        return sum(len(request.tokens) for request in waiting) + sum(unplanned)

    def _is_long(self, running: RunningRequest) -> bool:
        """This is judged once, by the work that it had left when admitted or after a fault."""
        if running.is_long is None:
            count = running.unplanned
            scored = count if running.request.is_scoring else 0
            seconds = self._clock.predict(count, StepCost.pairs(running.planned, count), scored)
            images = [i for i in running.request.submission.images if i.end > running.planned]
            seconds += sum(self._clock.image_seconds(image.tokens) for image in images)
            steps_by_time = min(seconds / STEP_SECONDS, count / _SMALLEST_CHUNK)
            steps_by_size = count / self._settings.max_num_batched_tokens
            running.is_long = max(steps_by_time, steps_by_size) > _LONG_PROMPT_STEPS
        return running.is_long
