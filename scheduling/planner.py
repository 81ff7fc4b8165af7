"""The scheduler's loop as plain calls: plan a step, commit its result, rewind after a fault."""

import operator
from collections import deque
from collections.abc import Sequence
from itertools import cycle

from contracts.cache_kinds import CacheKind, FullCache
from contracts.faults import FaultKind
from contracts.requests import Adapter, Finish, Progress, Score
from contracts.settings import Settings
from contracts.steps import NO_TOKEN, StepPlan, StepResult
from kv.blocks import BlockPool
from kv.prefix_cache import KvCache
from scheduling.batching import Batcher
from scheduling.drafting import DraftPolicy
from scheduling.images import tower_seconds
from scheduling.queues import RequestQueues
from scheduling.recovery.blame import CANARY, BackendStatus, FaultPolicy, Verdict
from scheduling.request_state import Request, RunningRequest
from scheduling.runs import (
    MAX_STEPS,
    can_become_run,
    can_have_drafts,
    make_run,
    make_speculative_run,
)
from scheduling.snapshots import plan_snapshots
from scheduling.step_builder import Step
from scheduling.timing import StepClock

# However quick its last chunk was, sparse attention is taken to cost this share of dense.
_CHEAPEST_SPARSE = 0.01


class Planner:
    def __init__(
        self,
        settings: Settings,
        pool: BlockPool,
        clock: StepClock,
        groups: Sequence[CacheKind] = (FullCache(),),
    ) -> None:
        self._settings = settings
        self.clock = clock
        self.queues = RequestQueues(settings, KvCache(pool, groups, settings.block_size))
        self.policy = FaultPolicy(settings, self.queues)
        self.in_flight: deque[Step] = deque()
        self._epoch = self._sequence = 0
        self._batcher = Batcher(settings, self.queues, clock)
        self.drafting: DraftPolicy | None = None
        if settings.speculation:
            self.drafting = DraftPolicy(settings.speculation, clock.cost)

    def plan(self, now: float, run_seconds: float = 0.0) -> Step | None:
        """The next step, assuming that those in flight succeed. None if there is nothing to add.

        A step of decodes is lengthened to a run of up to `run_seconds`.
        """
        step = self._fill_step(now)
        if step is None:
            return None
        plan = step.plan
        if can_become_run(step, self.queues, self._settings) and not self.policy.is_watching:
            self._lengthen(step, now, run_seconds)
        if self.queues.cache.state_rules:
            plan_snapshots(step)
        plan.to_host, plan.from_host = self.queues.pool.host.take_copies()
        tokens = plan.rows
        first = self.clock.predict(tokens, step.pairs, step.scored, plan.copies)
        first += self.clock.cost.per_state_copy * step.state_copies
        if plan.images:
            first += tower_seconds(plan, self.clock)
        step.seconds = first + (plan.steps - 1) * self.clock.predict(tokens, step.pairs)
        step.seconds *= 1 + max(plan.drafts, default=0)  # A draft model may be as slow.
        self._sequence += 1
        self.in_flight.append(step)
        return step

    def commit(self, result: StepResult) -> list[Progress]:
        """Take the result of the oldest step or run in flight."""
        if result.epoch != self._epoch or not self.in_flight:
            return []
        step = self.in_flight.popleft()
        plan = step.plan
        if plan.drafts:
            return self._commit_drafts(step, result) + self._review(after_commit=True)
        self._learn(step, result.seconds / plan.steps)
        for (chunk, _, _), scores in zip(plan.scorings, result.prompt_scores, strict=True):
            request, start = step.requests[chunk].request, plan.starts[chunk]
            if request.prompt_report:
                request.prompt_report.scores[start : start + len(scores)] = scores
        ends = list(map(operator.add, plan.starts, plan.counts))
        if self.drafting:  # Drafts that were accepted since it was planned have moved its decodes.
            ends[: plan.decodes] = (len(r.request.tokens) for r in step.requests[: plan.decodes])
        progress = []
        # A block is cached under its tokens, so each step's are appended before the next counts.
        for number in range(plan.steps):
            self.queues.advance(step.requests, [end + number for end in ends])
            progress += self._take_tokens(step, result, first_index=number * len(plan.sampled))
        if step.requests[0].request.submission is CANARY:
            progress = []  # It runs alone, and no client waits for it.
        return progress + self._review(after_commit=True)

    def cancel(self, request_id: int) -> list[Progress]:
        self.queues.remove(request_id)
        return self._review()

    def fail_waiting_for(self, adapter: Adapter) -> list[Progress]:
        """End the requests that brought this copy of an adapter. Others' copies may yet load."""
        failed = [r for r in self.queues.waiting.values() if r.submission.adapter == adapter]
        return [self._end(request, None, "adapter") for request in failed] + self._review()

    def judge(
        self, fault: FaultKind, now: float, backend: BackendStatus
    ) -> tuple[Verdict, list[Progress]]:
        """Give up the steps in flight, and decide whom to blame."""
        requests = dict.fromkeys(running for step in self.in_flight for running in step.requests)
        tokens = max((step.plan.rows for step in self.in_flight), default=0)
        self.in_flight.clear()
        return self.policy.judge(fault, requests, tokens, now, backend), self._review()

    def resume(self, epoch: int, kv_intact: bool) -> list[Progress]:
        """Start again from the last commit, on a new group."""
        self.in_flight.clear()
        self._epoch, self._sequence = epoch, 0
        self.queues.rewind(kv_intact)
        return self._review()

    @property
    def isolating(self) -> bool:
        return self.policy.running_suspect() is not None

    def long_prompts(self) -> list[RunningRequest]:
        """Those under way that take many steps, and so take turns with all other prompts."""
        return [running for running in self.queues.running.values() if running.is_long_prefill]

    def _fill_step(self, now: float) -> Step | None:
        budget = self.policy.token_budget(now)
        while True:
            step = Step(StepPlan(self._epoch, self._sequence))
            suspect = self.policy.running_suspect()
            if suspect is None:
                self._batcher.fill(step, budget, now, paused=self.policy.paused)
            elif not self.in_flight:
                self._batcher.fill_alone(step, suspect, budget)
            if step.requests:
                return step
            if step.lacks_blocks and not self.in_flight:
                # Prompts are waiting for each other's blocks. The oldest always fits alone.
                self.queues.preempt_last()
            elif self.policy.running_suspect() is suspect:
                # Had a suspect been admitted or preempted just now, there would be other work.
                return None

    def _lengthen(self, step: Step, now: float, run_seconds: float) -> None:
        """Make a run of a step of decodes, and give them drafts if that pays."""
        settings, decodes = self._settings, len(step.requests)
        fitting = self.clock.decode_steps_within(run_seconds, decodes, step.pairs)
        steps = settings.num_scheduler_steps or min(fitting, MAX_STEPS)
        if self.drafting and can_have_drafts(step):
            rows = min(settings.max_decodes, self.policy.token_budget(now))
            if drafts := self.drafting.choose(step, rows - decodes):
                steps = 1 if step.is_probe else max(steps, 1)
                make_speculative_run(step, steps, drafts, self.queues)
                return
        if steps > 1:
            make_run(step, steps, self.queues)

    def _commit_drafts(self, step: Step, result: StepResult) -> list[Progress]:
        plan, progress, first = step.plan, [], 0
        assert self.drafting
        self.drafting.observe_drafts(step, result)
        if all(result.kept) and not step.is_probe:
            self.clock.observe_decodes(plan.decodes, step.pairs, result.seconds / plan.steps)
        most = max(plan.drafts)
        for running, kept in zip(cycle(step.requests), result.kept):
            running.planned += max(kept - 1, 0)
            running.drafts_in_flight -= most
            for index in range(first, first + kept):
                if running.is_live:
                    self.queues.advance([running], [len(running.request.tokens)])
                    progress.append(self._take_token(running.request, result, index))
            first += kept
        return progress

    def _take_tokens(self, step: Step, result: StepResult, first_index: int) -> list[Progress]:
        progress = []
        for index, chunk in enumerate(step.plan.sampled, first_index):
            running = step.requests[chunk]
            if running.is_live:
                progress.append(self._take_token(running.request, result, index))
        return progress

    def _take_token(self, request: Request, result: StepResult, index: int) -> Progress:
        if index in result.stuck:
            return self._end(request, None, "stuck")
        return self._append(request, result.tokens[index], result.scores.get(index))

    def _learn(self, step: Step, seconds: float) -> None:
        """Correct the cost model by the time that a step took."""
        # The time is the first pipeline stage's, and prompts are scored on the last.
        if step.plan.from_host or (step.scored and self._settings.pipeline_parallel_size > 1):
            return
        if step.plan.images:
            return  # The tower's share of the time is not known.
        tokens = len(step.plan.tokens)
        if step.plan.decodes and not step.scored:
            prompts = tokens - step.plan.decodes, step.pairs - step.decode_pairs
            self.clock.observe_decodes_share(seconds, *prompts)
        if step.plan.decodes == tokens:
            self.clock.observe_decodes(tokens, step.pairs, seconds)
            if self.drafting:
                self.drafting.observe_plain(step, seconds)
        if step.sparse is None:
            self.clock.observe(tokens, step.pairs, step.scored, seconds)
            return
        # How sparse a prompt is depends on its text, and says nothing of the device.
        running, dense_pairs, predicted_pairs = step.sparse
        other_pairs = step.pairs - predicted_pairs
        cost = (self.clock.pairs_in(seconds, tokens, step.scored) - other_pairs) / dense_pairs
        running.sparse_cost = max(cost, running.sparse_cost / 2, _CHEAPEST_SPARSE)

    def _review(self, after_commit: bool = False) -> list[Progress]:
        """Bring the fault policy up to date, and end the requests that it has found guilty."""
        ended = [self._end(request, None, "fault") for request in self.policy.review(after_commit)]
        return ended + self._review() if ended else []

    def _append(self, request: Request, token: int, score: Score | None) -> Progress:
        submission = request.submission
        if token == NO_TOKEN:
            return self._end(request, None, "nan")
        if token in submission.stop_tokens:
            return self._end(request, token, "stop", score)
        if len(request.tokens) + 1 >= submission.max_length:
            return self._end(request, token, "length", score)
        progress = _progress(request, token, None, score)
        request.append(token)
        return progress

    def _end(
        self, request: Request, token: int | None, finish: Finish, score: Score | None = None
    ) -> Progress:
        self.queues.remove(request.submission.id)
        return _progress(request, token, finish, score)


def _progress(
    request: Request, token: int | None, finish: Finish | None, score: Score | None
) -> Progress:
    position = len(request.tokens) - len(request.submission.prompt)
    prompt_report = None if position else request.prompt_report
    return Progress(request.submission.id, position, token, finish, score, prompt_report)
