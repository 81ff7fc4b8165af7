"""What a step asks of the recurrent layers, and where each request's state lies in the pool.

A request's state, for all of a rank's recurrent layers, is one array of float32 words. It fills
the blocks that its block table names, in turn, and each block's pages in turn.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from contracts.arithmetic import ceil_div

RECORD = 4  # words in the work list's header, and in each of its items
START = 1  # the field of a chunk's record
SCRATCH = 0  # the block that a made-up request's table names, which must not change


class RecurrentStep(NamedTuple):
    """The first `decodes` chunks are single tokens, and the chunks' rows lie end to end.

    A CUDA graph keeps only whether there are prompts. It reads the rest from `work`.
    """

    decodes: int
    prompts: list[int]  # the number of tokens in each later chunk
    work: Tensor  # int32 [records, RECORD], as `build_worklist` made it
    tables: Tensor  # [slots, entries]
    # Set in a step that verifies drafts, which has no `decodes`. The states then stay as they are,
    # and each layer passes its rule and its inputs to this.
    save_inputs: Callable[..., None] | None = None


def tile_tokens(dtype: torch.dtype) -> int:
    """How many of a prompt's tokens the kernels take at once. float32 has no tensor cores."""
    return 64 if dtype.itemsize == 2 else 16


def build_worklist(
    slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, decodes: int, tile: int
) -> np.ndarray:
    """A header, a record for each chunk, and then one for each tile of a prompt's chunk.

    The header is (decodes, chunks, tiles, tokens), a chunk is (slot, start, first row, count), and
    a tile is (chunk, offset in the chunk, first row, count).
    """
    first_rows = np.cumsum(counts) - counts
    tiles = [
        (chunk, offset, first_rows[chunk] + offset, min(tile, counts[chunk] - offset))
        for chunk in range(decodes, len(counts))
        for offset in range(0, counts[chunk], tile)
    ]
    header = decodes, len(counts), len(tiles), counts.sum()
    chunks = np.stack([slots, starts, first_rows, counts], axis=1)
    return np.vstack([header, chunks, np.reshape(tiles, (-1, RECORD))]).astype(np.int32)


def as_words(pages: Tensor) -> Tensor:
    """The pool as float32 [pages in a block, blocks, words], whatever type its KV has."""
    return pages.flatten(2).view(torch.float32)


class LayerStates:
    """A copy of one layer's part of some requests' states, which `store` puts back."""

    def __init__(self, pool: Tensor, tables: Tensor, words: range) -> None:
        """`pool` is from `as_words`, and `tables` has a row for each request."""
        block_pages, _, page_words = pool.shape
        first, end = words.start // page_words, ceil_div(words.stop, page_words)
        pages = torch.arange(first, end, device=pool.device)
        self._pool, self._pages = pool, pages % block_pages
        self._blocks = tables[:, pages // block_pages]
        self._copy = pool[self._pages, self._blocks]
        self.words = self._copy.flatten(1).narrow(1, words.start % page_words, len(words))

    def store(self) -> None:
        # The scratch block is given what it has. Leaving it out would need a wait for the device.
        is_scratch = (self._blocks == SCRATCH)[:, :, None]
        scratch = self._pool[self._pages, SCRATCH]
        self._pool[self._pages, self._blocks] = torch.where(is_scratch, scratch, self._copy)
