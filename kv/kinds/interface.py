"""What the block accounting needs to know about a kind of cache that keeps pages of tokens."""

from collections.abc import Callable
from typing import Protocol

# Given a range of indexes in a block table, how many of them in a row, counted from its start,
# the prefix cache has blocks for.
CountCached = Callable[[range], int]


class CacheRules(Protocol):
    # Whether a request keeps all its blocks until it ends. If so, it takes those for its whole
    # prompt when it is admitted, and whatever can resume at a position can resume before it too.
    keeps_all_blocks: bool

    def first_needed(self, index: int) -> int:
        """The first block that a request reads if it resumes at the start of block `index`."""

    def max_blocks(self, tokens: int, chunk: int) -> int:
        """The most blocks that a request of `tokens` needs at once, with `chunk` in a step."""

    def last_resumable(self, end: int, count_cached: CountCached) -> int:
        """The greatest index, up to `end`, at which the prefix cache lets a request resume."""
