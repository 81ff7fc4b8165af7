"""Dense Dual Chunk Attention: one online softmax, whose query changes at the chunks' edges.

A tile's keys are split evenly among programs, whose partial results a second kernel merges.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels import fp8
from gpu_ops.kernels.attention.paged import Tiling
from gpu_ops.kernels.attention.softmax import absorb, normalized, nothing, pool_constants

_MOST_SPLITS = 128


def attend(
    queries: Tensor,  # [3, rows, heads, head size]
    pool: tuple[Tensor, Tensor, Tensor],  # keys, values, block tables
    out: Tensor,
    tiles: Tensor,  # int32 records of (first row, rows, slot, first position)
    tokens: int,  # the most rows of a tile
    splits: int,
    chunk: int,
    tiling: Tiling,
) -> None:
    (keys, values, tables), (_, _, heads, size) = pool, queries.shape
    splits = max(1, min(splits, _MOST_SPLITS))
    partials = out.new_empty(len(tiles) * tokens, heads, splits, size, dtype=torch.float32)
    log_sums = partials.new_empty(partials.shape[:3])
    constants = pool_constants(keys, heads)
    _dual_chunk[(keys.shape[2], len(tiles), splits)](
        *(queries, fp8.as_stored(keys)[0], fp8.as_stored(values)[0], tables, tiles),
        *(partials, log_sums, queries.shape[1]),
        CHUNK=chunk,
        TABLE_STRIDE=tables.stride(0),
        TOKENS=tokens,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **constants,
    )
    _merge_splits[(len(partials), heads)](
        partials, log_sums, tiles, out, splits, tokens, size, constants["SIZE_TILE"], _MOST_SPLITS
    )


@triton.jit
def part_keys(
    part: tl.tensor, position: tl.tensor, low: tl.tensor, high: tl.tensor, CHUNK: tl.constexpr
) -> tl.tuple:
    """Which of the keys from `low` to `high` are in a part, for a query at `position`."""
    begin = (position // CHUNK - part) * CHUNK
    return tl.maximum(low, tl.where(part == 2, 0, begin)), tl.minimum(high, begin + CHUNK)


@triton.jit(do_not_specialize=["all_rows"])
def _dual_chunk(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    all_rows: int,
    CHUNK: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    MANTISSA: tl.constexpr,
) -> None:
    kv_head, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    tile = tiles + 4 * tl.program_id(1)
    first, count, slot = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        return
    position, tokens = tl.load(tile + 3), tl.arange(0, ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, SIZE_TILE)[None, :]
    inside = (tokens < count)[:, None] & (dims < SIZE)
    source = (keys + kv_head * SIZE, values + kv_head * SIZE, tables + slot * TABLE_STRIDE)
    share = tl.cdiv(position + count, splits * KEYS) * KEYS
    low, high = split * share, tl.minimum((split + 1) * share, position + count)
    state = nothing(ROWS, SIZE_TILE)
    for part in range(3):
        begin, end = part_keys(part, position, low, high, CHUNK)
        if begin < end:
            rows = part * all_rows + first + tokens
            q = tl.load(
                queries + ((rows * KV_HEADS * GROUP + heads) * SIZE)[:, None] + dims, inside, 0.0
            )
            edge = begin + tl.maximum(tl.minimum(position + 1, end) - begin, 0) // KEYS * KEYS
            state = absorb(
                state, q, position + tokens, source, begin, edge, False,
                SCALE, 0, BLOCK, KV_HEADS * SIZE, SIZE, KEYS, MANTISSA,
            )  # fmt: skip
            state = absorb(
                state, q, position + tokens, source, edge, end, True,
                SCALE, 0, BLOCK, KV_HEADS * SIZE, SIZE, KEYS, MANTISSA,
            )  # fmt: skip
    result, log_sum = normalized(state)
    at = ((tl.program_id(1) * TOKENS + tokens) * KV_HEADS * GROUP + heads) * splits + split
    tl.store(partials + at[:, None] * SIZE + dims, result, inside)
    tl.store(log_sums + at, log_sum, tokens < count)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    splits: int,
    TOKENS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    tile, token = tiles + 4 * (tl.program_id(0) // TOKENS), tl.program_id(0) % TOKENS
    if token >= tl.load(tile + 1):
        return
    head, heads = tl.program_id(1), tl.num_programs(1)
    dims, present = tl.arange(0, SIZE_TILE), tl.arange(0, SPLITS) < splits
    at = (tl.program_id(0) * heads + head) * splits + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + at, present, float("-inf"))
    shares = tl.exp2(logs - tl.max(logs))
    parts = tl.load(partials + at[:, None] * SIZE + dims, present[:, None] & (dims < SIZE), 0.0)
    result = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + ((tl.load(tile) + token) * heads + head) * SIZE + dims, result, dims < SIZE)
