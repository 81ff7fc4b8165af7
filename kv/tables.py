"""The blocks that one running request holds, and what the workers have been told of them."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

from contracts.arithmetic import ceil_div
from kv.blocks import SCRATCH_BLOCK, BlockPool
from kv.hashes import cache_keys
from kv.held_state import HeldState
from kv.kinds.interface import CacheRules


@dataclass(slots=True)
class BlockTable:
    """A request's blocks in one cache group."""

    rules: CacheRules
    blocks: list[int]  # one for each `block_size` positions
    first: int  # Entries before this index are behind a window, and name the scratch block.
    # The workers know that the entries before the first index name the scratch block, and they
    # know all the entries before the second.
    announced_first: int = 0
    announced_end: int = 0


class BlockTables:
    """A table for each cache group that keeps pages of tokens, and any recurrent state."""

    __slots__ = ("_block_size", "_pool", "announced_tokens", "capacity", "groups", "state")

    def __init__(
        self, pool: BlockPool, block_size: int, groups: list[BlockTable], state: HeldState | None
    ) -> None:
        self._pool = pool
        self._block_size = block_size
        self.groups = groups
        self.state = state
        # Every group has blocks for the positions before this one.
        self.capacity = min(len(table.blocks) for table in groups) * block_size
        # A step that ends by this position has nothing to tell the workers about the tables.
        self.announced_tokens = 0

    def blocks_missing(self, tokens: int) -> int:
        """How many blocks `extend` would take."""
        end = ceil_div(tokens, self._block_size)
        missing = 0
        for table in self.groups:
            missing += max(0, end - len(table.blocks))
        return missing

    def capacity_with(self, more_blocks: int) -> int:
        """The position that the tables can be extended to with so many more blocks."""
        shortest = self.capacity // self._block_size
        growing = sum(len(table.blocks) == shortest for table in self.groups)
        return self.capacity + more_blocks // growing * self._block_size

    def blocks_to_come(self, tokens: int, chunk: int) -> int:
        """How many more blocks than now it must hold at once to get through `tokens`."""
        end, total = ceil_div(tokens, self._block_size), 0
        for table in self.groups:
            held = len(table.blocks) - table.first
            most = min(end - table.first, table.rules.max_blocks(tokens, chunk))
            total += max(0, most - held)
        return total

    def extend(self, tokens: int) -> None:
        """Take blocks for the positions before `tokens`. The pool must have them."""
        end = ceil_div(tokens, self._block_size)
        for table in self.groups:
            for _ in range(len(table.blocks), end):
                table.blocks.append(self._pool.allocate())
        self.capacity = max(self.capacity, end * self._block_size)

    def publish(self, first: int, digests: list[bytes]) -> None:
        """Put sealed blocks, from index `first` on, in the prefix cache."""
        for group, table in enumerate(self.groups):
            for index, key in enumerate(cache_keys(digests, group), first):
                if index >= table.first:
                    self._pool.publish(table.blocks[index], key)

    def has_blocks_behind(self, index: int) -> bool:
        """Whether `release_behind` would release any."""
        return any(table.rules.first_needed(index) > table.first for table in self.groups)

    def can_resume_at(self, index: int) -> bool:
        """Whether it still holds what a request resuming at block `index` would read."""
        return all(table.rules.first_needed(index) >= table.first for table in self.groups)

    def release_behind(self, index: int) -> None:
        """Release the blocks that a request resuming at block `index` wouldn't read."""
        for table in self.groups:
            first = table.rules.first_needed(index)
            if first > table.first:
                # They are released in order, so that the oldest is the first to be evicted.
                self._pool.release(table.blocks[table.first : first])
                table.blocks[table.first : first] = [SCRATCH_BLOCK] * (first - table.first)
                table.first = first
                self.announced_tokens = 0

    def release_all(self) -> None:
        """Steps in flight may still write these blocks, but their next holder's steps run later."""
        if self.state:
            self.state.release_all()
        # The last positions go first, in all groups together: a prefix is no use without its
        # beginning, so its end should be evicted sooner.
        held = [reversed(table.blocks[table.first :]) for table in self.groups]
        by_position = chain.from_iterable(zip_longest(*held))
        self._pool.release(filter(None, by_position))

    def sealed_blocks(self, end: int) -> Iterator[int]:
        """The blocks that it holds before index `end`."""
        return chain.from_iterable(table.blocks[table.first : end] for table in self.groups)

    def announce(self, slot: int, tokens: int, new_blocks: array) -> None:
        """Add to a plan's `new_blocks` what the workers need for a step that ends at `tokens`.

        For a request that is new to them, that is every entry up to there. So nothing that the
        slot's last holder left in the tables shows through.
        """
        end = ceil_div(tokens, self._block_size)
        for group, table in enumerate(self.groups):
            for index in range(table.announced_first, table.first):
                new_blocks.extend((group, slot, index, SCRATCH_BLOCK))
            for index in range(max(table.first, table.announced_end), end):
                new_blocks.extend((group, slot, index, table.blocks[index]))
            table.announced_first, table.announced_end = table.first, end
        self.announced_tokens = end * self._block_size

    def announce_state(self, slot: int, new_blocks: array) -> None:
        """A live state stays in the same blocks, so each group of workers is told of them once."""
        if self.state:
            group = self.state.rules.group
            for index, block in enumerate(self.state.live):
                new_blocks.extend((group, slot, index, block))

    def forget_announcements(self) -> None:
        """New workers know nothing."""
        self.announced_tokens = 0
        for table in self.groups:
            table.announced_first = table.announced_end = 0
