"""A planner against a pretend group whose KV pool records exactly what was written where.

A recurrent state is a hash of every token that was put through it, so it shows any step that was
applied twice or skipped.
"""

import random
import zlib
from array import array
from collections import Counter, defaultdict
from itertools import chain

from contracts.arithmetic import ceil_div
from contracts.cache_kinds import FullCache, WindowCache
from contracts.requests import Sampling, Submission
from contracts.settings import Settings
from contracts.steps import LAST_SAMPLED, StepCost, StepResult
from kv.blocks import SCRATCH_BLOCK, BlockPool
from kv.layout import paged_kinds
from scheduling.planner import Planner
from scheduling.timing import StepClock

STOP = 0
FULL = (FullCache(),)


def next_token(context, seed):
    return zlib.crc32(array("i", [seed, *context]).tobytes()) % 23


def recur(state, tokens):
    return zlib.crc32(array("i", tokens).tobytes(), state)


def expected_answer(submission):
    tokens = list(submission.prompt)
    while True:
        tokens.append(next_token(tokens, submission.sampling.seed))
        if tokens[-1] in submission.stop_tokens or len(tokens) == submission.max_length:
            return tokens[len(submission.prompt) :]


class Simulation:
    def __init__(self, blocks, cost=None, host_blocks=0, groups=FULL, **settings):
        self.settings = Settings(model="none", **settings)
        clock = StepClock(cost or StepCost(1e-3, 1e-6, 1e-12), 1.0)
        self.planner = Planner(self.settings, BlockPool(blocks, host_blocks), clock, groups)
        self.groups = paged_kinds(groups)
        self.state_blocks = groups[-1].blocks if len(self.groups) < len(groups) else 0
        self.pool = {}  # each block's KV: for each token, a hash of its cache group and context
        self.computed_tokens = 0
        self.submissions, self.answers, self.endings = {}, {}, {}
        self.epoch, self.now, self.run_seconds = 0, 0.0, 0.0
        self.rng, self.acceptance = random.Random(0), 0.7  # of a pretend drafter
        self._new_group()

    def _new_group(self):
        self.host = {}
        # As on a worker, a table keeps the entries of its slot's last holder.
        self.tables = defaultdict(dict)  # by cache group and slot
        self.right_kv = {}  # what the pool should hold for each of those
        self.sealed_ends, self.max_lengths, self.snapshots_due = {}, {}, {}
        self.seeds, self.last_sampled, self.contexts, self.results = {}, {}, {}, []

    def submit(self, prompt, count, seed=0, stops=(STOP,), salt=b"", **more):
        number, prompt = len(self.submissions), array("i", prompt)
        self.submissions[number] = submission = Submission(
            number, prompt, len(prompt) + count, Sampling(seed=seed), frozenset(stops), salt, **more
        )
        self.answers[number] = []
        self.planner.queues.add(submission)
        return number

    def cancel(self, number):
        self.endings.setdefault(number, "cancelled")
        self._deliver(self.planner.cancel(number))

    def plan(self):
        step = self.planner.plan(self.now, self.run_seconds)
        if step:
            assert step.plan.rows <= self.settings.max_num_batched_tokens
            self.computed_tokens += len(step.plan.tokens) * step.plan.steps
            self.results.append(self._execute(step))
        return step

    def commit(self):
        if self.results:
            self._deliver(self.planner.commit(self.results.pop(0)))

    def fault(self, kind, kv_intact=True, backend="fixed"):
        verdict, ended = self.planner.judge(kind, self.now, backend)
        self._deliver(ended)
        sealed = set(self.planner.queues.sealed_blocks()) if kv_intact else set()
        self.pool = {block: kv for block, kv in self.pool.items() if block in sealed}
        stale, self.epoch = self.results, self.epoch + 1
        self._new_group()
        self._deliver(self.planner.resume(self.epoch, kv_intact))
        assert all(self.planner.commit(result) == [] for result in stale)
        return verdict

    def finish(self, trap=lambda: False):
        """Run until idle. `trap` may fault in place of a commit."""
        for _ in range(20_000):
            while len(self.results) <= self.settings.pipeline_parallel_size and self.plan():
                pass
            if not self.results:
                return
            if not trap():
                self.commit()
        raise AssertionError("no end in sight")

    def audit(self):
        queues = self.planner.queues
        held = Counter(
            block
            for running in queues.running.values()
            for table in running.tables.groups
            for block in table.blocks
            if block != SCRATCH_BLOCK
        )
        for state in filter(None, (running.tables.state for running in queues.running.values())):
            held.update(chain(state.live, *(snapshot.blocks for snapshot in state.snapshots)))
        assert queues.pool.used == len(held)
        assert all(queues.pool.holders(block) == count for block, count in held.items())
        assert len({running.slot for running in queues.running.values()}) == len(queues.running)

    def check_answers(self):
        """Every request ended once, with its undisturbed answer, and nothing is held."""
        queues = self.planner.queues
        assert not queues.running and not queues.waiting and queues.pool.used == 0
        assert self.endings.keys() == self.submissions.keys()
        for number, answer in self.answers.items():
            expected = expected_answer(self.submissions[number])
            whole = self.endings[number] in ("stop", "length")
            assert answer == (expected if whole else expected[: len(answer)])

    def _deliver(self, progress):
        for entry in progress:
            assert entry.id not in self.endings
            assert entry.position == len(self.answers[entry.id])
            if entry.token is not None:
                self.answers[entry.id].append(entry.token)
            if entry.finish:
                self.endings[entry.id] = entry.finish

    def _execute(self, step):
        plan = step.plan
        self._copy_blocks(plan)
        self._update_tables(plan)
        self.sealed = set(self.planner.queues.sealed_blocks()) if self.state_blocks else set()
        for slot, *blocks in self._rows(plan.restores, 1):
            self._copy_state(blocks, self._live_state(slot))
        for new_request in plan.new_requests:
            self.sealed_ends[new_request.slot] = new_request.sealed_end
            self.max_lengths[new_request.slot] = new_request.max_length
            self.snapshots_due[new_request.slot] = {}
            slot, chunk = new_request.slot, plan.slots.index(new_request.slot)
            self.seeds[slot], self.contexts[slot] = new_request.sampling.seed, []
            self.right_kv |= {(group, slot): [] for group in range(len(self.groups))}
            self._extend_context(slot, step.requests[chunk].request.tokens[: plan.starts[chunk]])
        assert len(set(plan.slots)) == len(plan.slots)
        assert set(plan.counts[: plan.decodes]) <= {1}
        for position, slot, *blocks in self._rows(plan.snapshots, 2):
            assert position > len(self.contexts[slot]), "a snapshot of a position that has passed"
            self.snapshots_due[slot][position] = blocks
        if plan.drafts:
            return self._verify_drafts(plan)
        starts = self._true_starts(plan)
        tokens, sampled = iter(plan.tokens), []
        for chunk, (slot, start) in enumerate(zip(plan.slots, starts, strict=True)):
            assert len(self.contexts[slot]) == start
            given = [next(tokens) for _ in range(plan.counts[chunk])]
            if start > plan.starts[chunk] and self._has_ended(slot):
                assert plan.steps == 1
                sampled.append(STOP)
                continue
            self._extend_context(
                slot, [self.last_sampled[slot]] if given == [LAST_SAMPLED] else given
            )
            self._write(slot, start)
            if chunk in plan.sampled:
                self.last_sampled[slot] = next_token(self.contexts[slot], self.seeds[slot])
                sampled.append(self.last_sampled[slot])
        # A real step writes all its KV in a layer before it reads any.
        for slot, start in zip(plan.slots, starts, strict=True):
            self._read(slot, start)
        self._take_snapshots(plan)
        assert plan.steps == 1 or len(sampled) == plan.decodes == len(plan.tokens)
        for number in range(1, plan.steps):
            for slot, start in zip(plan.slots, starts, strict=True):
                self._extend_context(slot, [self.last_sampled[slot]])
                self._write(slot, start + number)
                self._read(slot, start + number)
                self.last_sampled[slot] = next_token(self.contexts[slot], self.seeds[slot])
                sampled.append(self.last_sampled[slot])
            self._take_snapshots(plan)
        assert self.settings.speculation or not any(self.snapshots_due.values())
        scores = [[None] * len(scoring.following) for scoring in plan.scorings]
        seconds = 1e-3 * plan.steps
        return StepResult(plan.epoch, plan.sequence, sampled, seconds, prompt_scores=scores)

    def _true_starts(self, plan):
        starts = list(plan.starts)
        for chunk, slot in enumerate(plan.slots[: plan.decodes]):
            if self.settings.speculation and plan.tokens[chunk] == LAST_SAMPLED:
                assert starts[chunk] <= len(self.contexts[slot])
                starts[chunk] = len(self.contexts[slot])
        return starts

    def _has_ended(self, slot):
        return len(self.contexts[slot]) + 1 >= self.max_lengths[slot]

    def _verify_drafts(self, plan):
        """The drafts that aren't accepted leave KV that is wrong."""
        assert not plan.new_requests and plan.rows <= self.settings.max_decodes
        for slot, token, start in zip(
            plan.slots, plan.tokens, self._true_starts(plan), strict=True
        ):
            assert len(self.contexts[slot]) == start
            if token != LAST_SAMPLED:
                self.last_sampled[slot] = token
        sampled, drafted, kept = [], [], []
        for _ in range(plan.steps):
            for slot, wanted in zip(plan.slots, plan.drafts, strict=True):
                if self._has_ended(slot):
                    drafted.append(0)
                    kept.append(0)
                    continue
                start = len(self.contexts[slot])
                end = min(start + 1 + max(plan.drafts), self.max_lengths[slot] - 1)
                self._spoil(slot, range(start, end))
                drafts = min(start + 1 + wanted, end, *self.snapshots_due[slot]) - start - 1
                accepted = 0
                while accepted < drafts and self.rng.random() < self.acceptance:
                    accepted += 1
                for _ in range(1 + accepted):
                    self._extend_context(slot, [self.last_sampled[slot]])
                    self.last_sampled[slot] = next_token(self.contexts[slot], self.seeds[slot])
                    sampled.append(self.last_sampled[slot])
                self._write(slot, start)
                self._read(slot, start)
                # The next step's inputs are made at once, and the tables must reach that far.
                if start + 2 + drafts + max(plan.drafts) < self.max_lengths[slot]:
                    last = (start + 1 + drafts + max(plan.drafts)) // self.settings.block_size
                    self._check_writable(self.tables[0, slot][last])
                drafted.append(drafts)
                kept.append(1 + accepted)
            self._take_snapshots(plan)
        seconds = 1.3e-3 * plan.steps
        return StepResult(plan.epoch, plan.sequence, sampled, seconds, drafted=drafted, kept=kept)

    def _spoil(self, slot, positions):
        size = self.settings.block_size
        for group in range(len(self.groups)):
            for position in positions:
                block = self.tables[group, slot][position // size]
                self._check_writable(block)
                self.pool.setdefault(block, [None] * size)[position % size] = "rejected"

    def _extend_context(self, slot, tokens):
        self.contexts[slot] += tokens
        for group in range(len(self.groups)):
            kv = self.right_kv[group, slot]
            for token in tokens:
                kv.append(hash((kv[-1] if kv else group, token)))

    def _copy_blocks(self, plan):
        pool = self.planner.queues.pool
        for host_block, block in zip(plan.to_host[::2], plan.to_host[1::2], strict=True):
            self.host[host_block] = self.pool[block][:]
        for host_block, block in zip(plan.from_host[::2], plan.from_host[1::2], strict=True):
            assert pool.holders(block) <= 1 and block not in pool.cached, "a shared write"
            self.pool[block] = self.host[host_block][:]

    def _update_tables(self, plan):
        entries = [tuple(plan.new_blocks[n : n + 4]) for n in range(0, len(plan.new_blocks), 4)]
        assert len({entry[:3] for entry in entries}) == len(entries), "an entry comes twice"
        for group, slot, index, block in entries:
            self.tables[group, slot][index] = block

    def _write(self, slot, start):
        size, first = self.settings.block_size, max(start, self.sealed_ends[slot])
        for group in range(len(self.groups)):
            for position, kv in enumerate(self.right_kv[group, slot][first:], first):
                block = self.tables[group, slot][position // size]
                self._check_writable(block)
                self.pool.setdefault(block, [None] * size)[position % size] = kv
        if self.state_blocks:
            self._advance_state(slot, start)

    def _check_writable(self, block):
        pool = self.planner.queues.pool
        assert pool.holders(block) == 1 and block not in pool.cached, "a shared write"
        assert block not in self.sealed, "a write to a sealed block"

    def _advance_state(self, slot, start):
        context, size = self.contexts[slot], self.settings.block_size
        for part, block in enumerate(self._live_state(slot)):
            self._check_writable(block)
            state = recur(self.pool[block][0] if start else part, context[start:])
            assert state == recur(part, context), "a step was applied twice, or skipped"
            self.pool[block] = [state] * size

    def _take_snapshots(self, plan):
        for slot in plan.slots:
            if blocks := self.snapshots_due[slot].pop(len(self.contexts[slot]), None):
                self._copy_state(self._live_state(slot), blocks)

    def _copy_state(self, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self._check_writable(target)
            self.pool[target] = self.pool[source][:]

    def _live_state(self, slot):
        return [self.tables[len(self.groups), slot][part] for part in range(self.state_blocks)]

    def _rows(self, numbers, leading):
        width = leading + self.state_blocks
        return [numbers[first : first + width] for first in range(0, len(numbers), width)]

    def _read(self, slot, start):
        """Each entry of its tables has its own KV or, behind a window, is the scratch block."""
        size, pool = self.settings.block_size, self.planner.queues.pool
        for group, kind in enumerate(self.groups):
            right_kv, table = self.right_kv[group, slot], self.tables[group, slot]
            blocks = list(map(table.get, range(ceil_div(len(right_kv), size))))
            freed = blocks.count(SCRATCH_BLOCK)
            first_read = max(0, start - kind.window + 1) if isinstance(kind, WindowCache) else 0
            assert freed * size <= first_read, "the step reads the scratch block"
            assert all(map(pool.holders, blocks[freed:])), "a table names a freed block"
            found = list(chain.from_iterable(map(self.pool.get, blocks[freed:])))
            wanted = right_kv[freed * size :]
            assert found[: len(wanted)] == wanted, "a stale or overwritten block"
