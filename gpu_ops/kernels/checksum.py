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


def copy_blocks(pages: Tensor, sums: Tensor, pairs: Tensor) -> None:
    count, stride, words = pages.shape
    tile = min(4096, triton.next_power_of_2(words))
    _copy_blocks[(len(pairs), count)](pages, pairs, sums, stride, words, tile, num_warps=8)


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
    tl.store(out + index * tl.num_programs(1) + page, _sum_page(source, None, WORDS, TILE))


@triton.jit(do_not_specialize=["all_blocks"], do_not_specialize_on_alignment=["pairs"])
def _copy_blocks(
    pages: tl.tensor,
    pairs: tl.tensor,
    sums: tl.tensor,
    all_blocks: int,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pair, page = pairs + 2 * tl.program_id(0), tl.program_id(1)
    source, target = tl.load(pair), tl.load(pair + 1)
    first = pages + page.to(tl.int64) * all_blocks * WORDS
    total = _sum_page(first + source * WORDS, first + target * WORDS, WORDS, TILE)
    tl.store(sums + target * tl.num_programs(1) + page, total)


@triton.jit
def _sum_page(
    source: tl.tensor, target: tl.tensor, WORDS: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The checksum of a page, which is copied on the way unless `target` is None."""
    sums = tl.zeros((TILE,), tl.int64)
    for start in range(0, WORDS, TILE):
        at = start + tl.arange(0, TILE)
        words = tl.load(source + at, at < WORDS, 0)
        if target is not None:
            tl.store(target + at, words, at < WORDS)
        sums += words.to(tl.int64) * (2 * at + 1).to(tl.int64)
    return tl.sum(sums) + 1
