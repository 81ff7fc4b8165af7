"""A recurrence overwrites its state at every step, so it can resume only from a snapshot."""

from collections.abc import Sequence

from contracts.arithmetic import ceil_div
from contracts.cache_kinds import StateCache
from kv.blocks import BlockPool

# A request needs its live state, its last snapshot, and the next one until that commits.
STATES_PER_REQUEST = 3


class StateRules:
    def __init__(self, kind: StateCache, group: int, block_size: int) -> None:
        self.group = group
        self.blocks = kind.blocks  # of one state
        self.block_size = block_size
        # Snapshots are taken at the ends of blocks, where the other groups can resume too.
        self.interval = ceil_div(kind.snapshot_interval, block_size) * block_size
        self._suffixes = [bytes([group]) + part.to_bytes(4) for part in range(kind.blocks)]

    def keys(self, digest: bytes) -> list[bytes]:
        """Those of a snapshot's blocks, given the digest of the tokens up to its position."""
        return [digest + suffix for suffix in self._suffixes]

    def last_resumable(self, digests: Sequence[bytes], end: int, pool: BlockPool) -> int:
        """The greatest index, up to `end`, before which the prefix cache has a whole snapshot."""
        for index in range(end, 0, -1):
            digest = digests[index - 1]
            has_first_block = pool.has(digest + self._suffixes[0])
            if has_first_block and pool.count_cached(self.keys(digest)) == self.blocks:
                return index
        return 0
