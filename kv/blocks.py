"""Who holds which KV block, and which blocks can be found again by their content."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kv.host import HostTier

# Padding and warm-up write here. It is never handed out.
SCRATCH_BLOCK = 0


class BlockPool:
    """Blocks 1 to `size`. Each is empty, held by requests, or idle: cached and held by none."""

    def __init__(self, size: int, host_blocks: int = 0) -> None:
        self.size = size
        self.host = HostTier(host_blocks)
        self.clear()

    def clear(self) -> None:
        """Make every block empty, whoever holds it."""
        # A stack, so that a pool in lazily mapped host memory touches few pages.
        self._empty = list(range(self.size, SCRATCH_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * (self.size + 1)
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def used(self) -> int:
        return self.size - self.available

    @property
    def cached(self) -> Iterable[int]:
        return self._key_of.keys()

    def holders(self, block: int) -> int:
        return self._holders[block]

    def has(self, key: bytes) -> bool:
        """Whether a block is cached under it, here or in the host tier."""
        return key in self._block_of or key in self.host

    def count_cached(self, keys: Sequence[bytes]) -> int:
        """How many of `keys` in a row, from the first, have a block here or in the host tier."""
        for count, key in enumerate(keys):
            if key not in self._block_of and key not in self.host:
                return count
        return len(keys)

    def find(self, keys: Iterable[bytes]) -> list[int | None]:
        return list(map(self._block_of.get, keys))

    def count_held(self, cached: Sequence[int]) -> int:
        """How many of these cached blocks some request holds, so that sharing them is free."""
        return len(cached) - sum(map(self._idle.__contains__, cached))

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            key = self._key_of.pop(block)
            del self._block_of[key]
            self.host.keep(block, key)
        self._holders[block] = 1
        return block

    def allocate_many(self, count: int) -> list[int]:
        """As many calls of `allocate` would, but quicker while there are empty blocks."""
        first = max(0, len(self._empty) - count)
        blocks = self._empty[first:]
        del self._empty[first:]
        for block in blocks:
            self._holders[block] = 1
        return blocks + [self.allocate() for _ in range(count - len(blocks))]

    def publish(self, block: int, key: bytes) -> None:
        """Cache a full, committed block, unless another has the same content."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, blocks: Iterable[int]) -> None:
        """Those that stay in the prefix cache will be evicted in this order."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._empty.append(block)
