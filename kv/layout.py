"""The shape of one rank's KV pool. Every attention backend reads this one layout.

The pool is one array of equal blocks. The model's layers are dealt into *cache groups*, each of
one kind of cache. A block holds `block_size` tokens for all the layers of one group, and a request
has a block table for each group, so all kinds draw on the same memory. Each tensor that a layer
caches, such as its K, takes one *page* of the block, unless all of them fit in one side by side.

Recurrent layers make one more group, which is the last. A request's state for all of them is one
array of float32 words, spread over the first entries of its table in that group.
"""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from contracts.arithmetic import ceil_div
from contracts.cache_kinds import CacheKind, FullCache, PagedKind, StateCache
from contracts.hardware import TensorShape
from kv.kinds import rules_for
from kv.kinds.state import STATES_PER_REQUEST

# Each group costs the workers a block table, and attention's preparation in every step. So there
# are few, and one more must save at least this share of memory.
_MAX_GROUPS = 6  # twice this, if one kind's layers take twice the pages of another's
_SAVING_PER_GROUP = 0.02
# Each layer's part of a state starts on a multiple of this many words, for wide loads.
_STATE_ALIGNMENT = 128


@dataclass(frozen=True, slots=True)
class LayerPlace:
    group: int
    index: int  # among the group's layers on its pipeline stage
    pages: range  # its own, in each of the group's blocks
    first_word: int = 0  # where a recurrent layer's part of the state starts


def pages_of_layer(sizes: Sequence[int], token_size: int) -> int:
    """By a layer whose tensors have these sizes for each token, where a page has `token_size`."""
    return 1 if sizes and sum(sizes) <= token_size else len(sizes)


def cache_groups(
    kinds: Sequence[CacheKind], state_blocks: int = 0, page_counts: Sequence[int] = ()
) -> tuple[CacheKind, ...]:
    """The kind of each cache group, full ones first, given the kind of each layer in the model.

    `page_counts` are those of each layer, and matter only if they differ.
    """
    state = (StateCache(state_blocks),) if StateCache() in kinds else ()
    pages = dict(zip(kinds, page_counts or [1] * len(kinds), strict=True))
    return _paged_groups(paged_kinds(kinds), pages) + state


def paged_kinds(kinds: Sequence[CacheKind]) -> list[PagedKind]:
    return [kind for kind in kinds if not isinstance(kind, StateCache)]


def reserved_state_blocks(groups: Sequence[CacheKind]) -> int:
    """What each request needs for its recurrent state and snapshots, however short it is."""
    return STATES_PER_REQUEST * sum(kind.blocks for kind in groups if isinstance(kind, StateCache))


def _paged_groups(
    kinds: Sequence[PagedKind], pages: Mapping[CacheKind, int]
) -> tuple[CacheKind, ...]:
    """`pages` are those that one layer of each kind takes. A `size` is the pages in a block."""
    layers = Counter(sorted(kinds, key=lambda kind: kind != FullCache()))
    counts = [pages[kind] for kind in kinds]
    full_pages = layers[FullCache()] * pages.get(FullCache(), 0)

    def groups_of(size: int) -> list[PagedKind]:
        needed = {kind: ceil_div(count, size // pages[kind]) for kind, count in layers.items()}
        return [kind for kind, groups in needed.items() for _ in range(groups)]

    def cost(size: int) -> float:
        # A group with fewer than `size` pages leaves part of each block unused. Short requests
        # pay for that in every group, and long ones mostly in the full groups.
        groups = groups_of(size)
        short = len(groups) * size / sum(counts)
        long = groups.count(FullCache()) * size / full_pages if full_pages else 1
        return (short + long) / 2 + _SAVING_PER_GROUP * len(groups)

    most = max(_MAX_GROUPS * max(counts) // min(counts), len(layers))
    sizes = [size for size in range(max(counts), sum(counts) + 1) if len(groups_of(size)) <= most]
    return tuple(groups_of(min(sizes, key=cost)))


def place_layers(
    groups: Sequence[CacheKind],
    kinds: Sequence[CacheKind],
    page_counts: Sequence[int],
    state_words: Sequence[int] = (),  # of each layer, if any is recurrent
) -> list[LayerPlace]:
    """Deal one pipeline stage's layers, of these `kinds`, in turn to the groups of their kind."""
    dealt: Counter[CacheKind] = Counter()
    pages_taken = [0] * len(groups)
    words_taken = 0
    layer_places = []
    for layer, (kind, page_count) in enumerate(zip(kinds, page_counts, strict=True)):
        if isinstance(kind, StateCache):
            layer_places.append(LayerPlace(len(groups) - 1, dealt[kind], range(0), words_taken))
            words_taken += ceil_div(state_words[layer], _STATE_ALIGNMENT) * _STATE_ALIGNMENT
            dealt[kind] += 1
            continue
        candidates = [number for number, group in enumerate(groups) if group == kind]
        index, turn = divmod(dealt[kind], len(candidates))
        group = candidates[turn]
        pages = range(pages_taken[group], pages_taken[group] + page_count)
        layer_places.append(LayerPlace(group, index, pages))
        pages_taken[group] = pages.stop
        dealt[kind] += 1
    return layer_places


def blocks_needed(groups: Sequence[CacheKind], tokens: int, block_size: int, chunk: int) -> int:
    """The most blocks that a request of `tokens` needs at once, with up to `chunk` in a step."""
    paged = (rules_for(kind, block_size).max_blocks(tokens, chunk) for kind in paged_kinds(groups))
    return sum(paged) + reserved_state_blocks(groups)


def longest_context(
    groups: Sequence[CacheKind], blocks: int, block_size: int, chunk: int, limit: int
) -> int:
    """The most tokens, up to `limit`, that one request can have in a pool of `blocks`."""
    return bisect.bisect_right(
        range(1, limit + 1),
        blocks,
        key=lambda tokens: blocks_needed(groups, tokens, block_size, chunk),
    )


def requests_at_once(
    groups: Sequence[CacheKind], blocks: int, tokens: int, block_size: int, chunk: int
) -> int:
    """How many requests of `tokens` fit, if they share no prefix and one is still in its prompt."""
    decoding = blocks_needed(groups, tokens, block_size, chunk=1)
    prefilling = blocks_needed(groups, tokens, block_size, chunk)
    return max(0, 1 + (blocks - prefilling) // decoding)


def tokens_held(groups: Sequence[CacheKind], blocks: int, block_size: int) -> int:
    """How many tokens have room for all their layers. Those behind a window take less."""
    return blocks // len(paged_kinds(groups)) * block_size


@dataclass(frozen=True, slots=True)
class PoolLayout:
    pages: int  # in a block
    block_size: int
    token_size: int  # a page's elements for each token. A narrower tensor takes the first of them.
    dtype: str
    drafter: "PoolLayout | None" = None  # of the pages that a drafter has beside each block

    def tensors(self, blocks: int) -> dict[str, TensorShape]:
        """For `blocks` blocks and the scratch block."""
        page = (self.block_size, self.token_size)
        tensors = {
            "pages": TensorShape((self.pages, blocks + 1, *page), self.dtype),
            "checksums": TensorShape((blocks + 1, self.pages), "int64"),
        }
        if self.drafter:
            tensors["draft_pages"] = self.drafter.tensors(blocks)["pages"]
        return tensors

    def host_tensor(self, blocks: int) -> TensorShape:
        """The host tier keeps each block's pages together, as words, and then the drafter's."""
        words = self.block_words + (self.drafter.block_words if self.drafter else 0)
        return TensorShape((blocks, words), "int32")

    @property
    def block_words(self) -> int:
        """How many float32 words of a recurrent state a block holds."""
        return self.tensors(0)["pages"].nbytes // 4

    @property
    def block_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors(0).values())
