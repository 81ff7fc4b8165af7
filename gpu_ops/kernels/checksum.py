"""Checksums of pages of memory, at the speed of reading them."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def checksums(pages: Tensor, blocks: Tensor) -> Tensor:
    count, stride, words = pages.shape
    out = torch.empty(len(blocks), count, dtype=torch.int64, device=pages.device)
    tile = min(4096, triton.next_power_of_2(words))
    _checksums[(len(blocks), count)](pages, blocks, out, stride, words, tile, num_warps=8)
    return out


@triton.jit(do_not_specialize=["all_blocks"], do_not_specialize_on_alignment=["blocks"])
def _checksums(
    pages: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    all_blocks: int,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index, page = tl.program_id(0), tl.program_id(1)
    source = pages + (page.to(tl.int64) * all_blocks + tl.load(blocks + index)) * WORDS
    sums = tl.zeros((TILE,), tl.int64)
    for start in range(0, WORDS, TILE):
        at = start + tl.arange(0, TILE)
        sums += tl.load(source + at, at < WORDS, 0).to(tl.int64) * (2 * at + 1).to(tl.int64)
    tl.store(out + index * tl.num_programs(1) + page, tl.sum(sums) + 1)
