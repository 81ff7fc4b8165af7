"""The blocks of one running request's recurrent state: the live state, and its snapshots.

A snapshot counts once the request has computed up to its position, and is *pending* until then.
The live state is never sealed or cached: steps in flight have taken it past any known position.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kv.blocks import BlockPool
from kv.hashes import BlockHashes
from kv.kinds.state import STATES_PER_REQUEST, StateRules


@dataclass(frozen=True, slots=True)
class Snapshot:
    position: int  # how many tokens the state had taken in
    blocks: list[int]


class HeldState:
    __slots__ = ("_pool", "due", "live", "rules", "snapshots")

    def __init__(self, pool: BlockPool, rules: StateRules, resumed: Snapshot | None) -> None:
        self._pool = pool
        self.rules = rules
        self.live = pool.allocate_many(rules.blocks)
        self.snapshots = [resumed] if resumed else []  # oldest first
        # A decode takes the next snapshot at the first end of a block from this position on.
        self.due = self.last_position + rules.interval

    @property
    def last_position(self) -> int:
        """That of its latest snapshot, pending or not. At 0, a state needs none."""
        return self.snapshots[-1].position if self.snapshots else 0

    @property
    def blocks_to_come(self) -> int:
        """Those of the states that were reserved for it, and that it doesn't hold now."""
        return max(0, STATES_PER_REQUEST - 1 - len(self.snapshots)) * self.rules.blocks

    @property
    def is_replacing_snapshot(self) -> bool:
        """Whether a step in flight will let it release one."""
        return len(self.snapshots) > 1

    def add_snapshot(self, position: int) -> list[int] | None:
        """Fresh blocks for a plan to copy the live state to, unless the pool is short of them."""
        if self._pool.available < self.rules.blocks:
            return None
        blocks = self._pool.allocate_many(self.rules.blocks)
        self.snapshots.append(Snapshot(position, blocks))
        self.due = position + self.rules.interval
        return blocks

    def publish(self, positions: range, hashes: BlockHashes) -> None:
        """Put its snapshots at these positions in the prefix cache. They must have committed."""
        for snapshot in self.snapshots:
            if snapshot.position in positions:
                digest = hashes[snapshot.position // self.rules.block_size - 1]
                for block, key in zip(snapshot.blocks, self.rules.keys(digest), strict=True):
                    self._pool.publish(block, key)

    def release_replaced(self, computed: int) -> None:
        """Of the snapshots that have committed, only the latest is needed."""
        while len(self.snapshots) > 1 and self.snapshots[1].position <= computed:
            self._pool.release(self.snapshots.pop(0).blocks)

    def rewind(self, computed: int) -> int:
        """Give up the pending snapshots. Returns the position that the request goes back to."""
        while self.last_position > computed:
            self._pool.release(self.snapshots.pop().blocks)
        self.due = self.last_position + self.rules.interval
        return self.last_position

    def release_all(self) -> None:
        self._pool.release(self.live)
        for snapshot in self.snapshots:
            self._pool.release(snapshot.blocks)

    def sealed_blocks(self, computed: int) -> Iterator[int]:
        for snapshot in self.snapshots:
            if snapshot.position <= computed:
                yield from snapshot.blocks
