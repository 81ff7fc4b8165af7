"""Where a request can resume from the prefix cache, and the blocks that it starts with.

One rule serves a new request and one that was preempted: resume at the last position that every
cache group can serve from sealed blocks, on the device or in the host tier.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from contracts.arithmetic import ceil_div
from contracts.cache_kinds import CacheKind, StateCache
from kv.blocks import SCRATCH_BLOCK, BlockPool
from kv.hashes import cache_keys
from kv.held_state import HeldState, Snapshot
from kv.kinds import rules_for
from kv.kinds.state import STATES_PER_REQUEST, StateRules
from kv.layout import paged_kinds
from kv.tables import BlockTable, BlockTables


@dataclass(frozen=True, slots=True)
class GroupHit:
    """The cached blocks that one group needs in order to resume."""

    first: int  # the index of the first in the block table, or of the last before a snapshot
    blocks: list[int | None]  # None for one that is in the host tier
    host_keys: list[bytes]  # of those in the host tier, in order

    @property
    def on_device(self) -> list[int]:
        return list(filter(None, self.blocks))


@dataclass(frozen=True, slots=True)
class PrefixHit:
    end: int  # the index of the block at which the request resumes
    groups: list[GroupHit]  # of those that keep pages of tokens
    snapshot: GroupHit | None
    # Where it could resume if it weren't for recurrent state: an earlier prompt went the same way
    # until there.
    fork: int
    # Its blocks before this index come from the cache. Those from `end` on are only read, while
    # the recurrent state catches up.
    sealed: int

    @property
    def parts(self) -> list[GroupHit]:
        return [*self.groups, self.snapshot] if self.snapshot else self.groups

    @property
    def device_end(self) -> int:
        """The index of the first block that must come from the host tier, or else `end`."""
        from_host = [hit.first + hit.blocks.index(None) for hit in self.groups if hit.host_keys]
        if self.snapshot and self.snapshot.host_keys:
            from_host.append(self.snapshot.first)
        return min(from_host, default=self.end)


class KvCache:
    def __init__(self, pool: BlockPool, groups: Sequence[CacheKind], block_size: int) -> None:
        self.pool = pool
        self.block_size = block_size
        self.rules = [rules_for(kind, block_size) for kind in paged_kinds(groups)]
        self.state_rules: StateRules | None = None
        if isinstance(groups[-1], StateCache):
            self.state_rules = StateRules(groups[-1], len(groups) - 1, block_size)
        self.frees_blocks = not all(rules.keeps_all_blocks for rules in self.rules)

    def find_prefix(self, digests: list[bytes]) -> PrefixHit:
        """The longest run of the blocks named by `digests` that a request can skip."""
        end = sealed = fork = self._last_resumable(digests)
        snapshot = None
        if self.state_rules:
            end = sealed = self._last_with_snapshot(digests, fork, self.state_rules)
            if end:
                snapshot = self._look_up(end - 1, self.state_rules.keys(digests[end - 1]))
            if self._can_share(digests[end:fork]):
                sealed = fork
        hits = []
        for group, rules in enumerate(self.rules):
            first = rules.first_needed(end)
            hits.append(self._look_up(first, cache_keys(digests[first:sealed], group)))
        return PrefixHit(end, hits, snapshot, fork, sealed)

    def blocks_to_run(self, hit: PrefixHit, tokens: int, chunk: int) -> int:
        """How many of the pool's available blocks it takes to get from `hit` through `tokens`."""
        end, total = ceil_div(tokens, self.block_size), 0
        for rules, group in zip(self.rules, hit.groups, strict=True):
            most = min(end - group.first, rules.max_blocks(tokens, chunk))
            total += most - self.pool.count_held(group.on_device)
        if self.state_rules:
            total += STATES_PER_REQUEST * self.state_rules.blocks
        return total

    def open_tables(self, hit: PrefixHit, tokens: int) -> BlockTables:
        """Take the blocks of `hit`, and the rest for `tokens` in the groups that keep them all."""
        pool = self.pool
        # All of the hit is pinned before anything is allocated, which could evict part of it.
        for group in hit.parts:
            pool.share(group.on_device)
        host_blocks = {
            key: pool.host.hold(key) for group in hit.parts for key in reversed(group.host_keys)
        }
        tables = []
        for rules, group in zip(self.rules, hit.groups, strict=True):
            blocks = [SCRATCH_BLOCK] * group.first + self._bring_to_device(group, host_blocks)
            if rules.keeps_all_blocks:
                end = ceil_div(tokens, self.block_size)
                blocks += [pool.allocate() for _ in range(len(blocks), end)]
            tables.append(BlockTable(rules, blocks, group.first))
        state, resumed = None, None
        if hit.snapshot:
            blocks = self._bring_to_device(hit.snapshot, host_blocks)
            resumed = Snapshot(hit.end * self.block_size, blocks)
        if self.state_rules:
            state = HeldState(pool, self.state_rules, resumed)
        return BlockTables(pool, self.block_size, tables, state)

    def _look_up(self, first: int, keys: list[bytes]) -> GroupHit:
        blocks = self.pool.find(keys)
        host_keys = [key for key, block in zip(keys, blocks, strict=True) if block is None]
        return GroupHit(first, blocks, host_keys)

    def _bring_to_device(self, hit: GroupHit, host_blocks: dict[bytes, int]) -> list[int]:
        """Its blocks, with fresh ones for the next step to fill from the host tier."""
        restored = [self.pool.allocate() for _ in hit.host_keys]
        for key, block in zip(hit.host_keys, restored, strict=True):
            self.pool.host.restore(host_blocks[key], block)
        next_restored = iter(restored)
        return [block or next(next_restored) for block in hit.blocks]

    def _can_share(self, digests: list[bytes]) -> bool:
        """Whether the pages of these tokens, which follow a snapshot, can all be read in place."""
        if self.frees_blocks:
            return False
        groups = range(len(self.rules))
        return all(all(self.pool.find(cache_keys(digests, group))) for group in groups)

    def _last_with_snapshot(self, digests: list[bytes], end: int, rules: StateRules) -> int:
        while True:
            with_snapshot = rules.last_resumable(digests, end, self.pool)
            if not self.frees_blocks:
                return with_snapshot
            end = self._last_resumable(digests[:with_snapshot])
            if end == with_snapshot:
                return end

    def _last_resumable(self, digests: list[bytes]) -> int:
        def count_cached(group: int, indexes: range) -> int:
            return self.pool.count_cached(cache_keys(digests[indexes.start : indexes.stop], group))

        end, to_ask = len(digests), list(enumerate(self.rules))
        while True:
            before = end
            for group, rules in to_ask:
                end = rules.last_resumable(end, partial(count_cached, group))
            if end == before:
                return end
            # A window may lack the blocks for the earlier position that another group went back to.
            to_ask = [(group, rules) for group, rules in to_ask if not rules.keeps_all_blocks]
