"""Who holds which KV block, and which blocks can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from kv.host import HostTier

# Padding and warm-up write here. It is never handed out.
SCRATCH_BLOCK = 0


class BlockHashes:
    """Names each full block of a growing token list by everything up to the block's end."""

    def __init__(self, tokens: array, block_size: int, salt: bytes) -> None:
        self._tokens = tokens
        self._block_size = block_size
        self._chain = [hashlib.sha256(salt).digest()]

    def __getitem__(self, index: int) -> bytes:
        chain, size = self._chain, self._block_size
        for start in range((len(chain) - 1) * size, (index + 1) * size, size):
            content = self._tokens[start : start + size].tobytes()
            chain.append(hashlib.sha256(chain[-1] + content).digest())
        return chain[index + 1]

    def between(self, first: int, end: int) -> Iterator[bytes]:
        return map(self.__getitem__, range(first, end))


class BlockPool:
    """Blocks 1 to `size`. Each is empty, held by requests, or idle: cached and held by none."""

    def __init__(self, size: int, host_blocks: int = 0) -> None:
        self.size = size
        self.host = HostTier(host_blocks)
        # A stack, so that a pool in lazily mapped host memory touches few pages.
        self._empty = list(range(size, SCRATCH_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * (size + 1)
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def used(self) -> int:
        return self.size - self.available

    @property
    def cached(self) -> Iterable[int]:
        return self._hash_of.keys()

    def holders(self, block: int) -> int:
        return self._holders[block]

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest leading run of `hashes`."""
        blocks = []
        for digest in hashes:
            if (block := self._block_of.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def count_idle(self, blocks: Iterable[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._idle.pop(block, None)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            digest = self._hash_of.pop(block)
            del self._block_of[digest]
            self.host.keep(block, digest)
        self._holders[block] = 1
        return block

    def publish(self, block: int, digest: bytes) -> None:
        """Cache a full, committed block, unless another has the same content."""
        if self._block_of.setdefault(digest, block) == block:
            self._hash_of[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a prefix is no use without its beginning, so its end is evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._empty.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._hash_of.clear()
