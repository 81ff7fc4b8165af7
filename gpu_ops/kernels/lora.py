"""LoRA in two launches for each matrix: rows shrink through A, then expand through B.

A program takes a tile of rows that have the same adapter. A has so few outputs that programs must
share out its inputs too, and the second kernel adds up their sums. That needs no atomics, so
results repeat, and don't depend on the other rows of the step.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels.chips import await_inputs, overlapping
from gpu_ops.kernels.elementwise import activated
from gpu_ops.lora import Lora


class Tiling(NamedTuple):
    splits: int  # of A's inputs
    depth: int  # inputs that are read at a time
    shrink_warps: int
    columns: int  # of B
    expand_warps: int


def choose_tiling(rank: int, element_bytes: int) -> Tiling:
    """A higher rank has more programs without splits, and needs more room for each column."""
    columns = max(16, min(256, 16384 // (rank * element_bytes)))
    return Tiling(max(1, 128 // rank), 512 // element_bytes, 4, columns, 4)


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, gated: bool = False, tiling: Tiling | None = None
) -> Tensor:
    rank, outputs = lora.b.shape[1:]
    ranks, inputs = lora.a.shape[1:]
    tiling = tiling or choose_tiling(rank, x.element_size())
    tiles, tile_count = lora.batch.tiles, lora.batch.tile_count(len(x))
    rows, rank_tile = tiles.shape[1] - 1, min(rank, 32)
    sums = x.new_empty(tile_count, tiling.splits, rows, ranks, dtype=torch.float32)
    common = {"ROWS": rows, "SPLITS": tiling.splits} | overlapping(x.device)
    _shrink[(ranks // rank_tile, tiling.splits, tile_count)](
        x,
        lora.a,
        tiles,
        sums,
        x.stride(0),
        lora.a.stride(0),
        inputs,
        ranks,
        RANKS=rank_tile,
        DEPTH=tiling.depth,
        num_warps=tiling.shrink_warps,
        **common,
    )
    result = out.new_empty(len(out), outputs // 2) if gated else out
    _expand[(triton.cdiv(result.shape[1], tiling.columns), tile_count)](
        sums,
        lora.b,
        lora.projection_of,
        tiles,
        out,
        result,
        out.stride(0),
        result.stride(0),
        lora.b.stride(0),
        result.shape[1],
        ranks,
        GATED=gated,
        RANK=rank,
        COLUMNS=tiling.columns,
        num_warps=tiling.expand_warps,
        num_stages=1,
        **common,
    )
    return result


@triton.jit
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    tiles: tl.tensor,
    sums: tl.tensor,
    x_stride: int,
    slot_stride: int,
    inputs: int,
    all_ranks: int,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    split, tile = tl.program_id(1), tl.program_id(2)
    ranks = tl.program_id(0) * RANKS + tl.arange(0, RANKS)
    slot, rows = _read_tile(tiles, tile, ROWS)
    depth = tl.arange(0, DEPTH)
    x += rows * x_stride + depth[None, :]
    a += slot * slot_stride + ranks[None, :] * inputs + depth[:, None]
    await_inputs(OVERLAP)
    if slot >= 0:
        total = tl.zeros((ROWS, RANKS), tl.float32)
        for start in range(split * DEPTH, inputs, SPLITS * DEPTH):
            inside = start + depth < inputs
            some = tl.load(x + start, (rows >= 0) & inside[None, :], 0.0)
            weights = tl.load(a + start, inside[:, None], 0.0)
            total = tl.dot(some, weights, total, input_precision="ieee")
        own = (tile * SPLITS + split) * ROWS + tl.arange(0, ROWS)[:, None]
        tl.store(sums + own * all_ranks + ranks[None, :], total, rows >= 0)


@triton.jit
def _expand(
    sums: tl.tensor,
    b: tl.tensor,
    projection_of: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    result: tl.tensor,
    out_stride: int,
    result_stride: int,
    slot_stride: int,
    width: int,  # of the result
    all_ranks: int,
    GATED: tl.constexpr,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, tile = tl.program_id(0) * COLUMNS, tl.program_id(1)
    columns = first + tl.arange(0, COLUMNS)[None, :]
    slot, rows = _read_tile(tiles, tile, ROWS)
    # B doesn't depend on the kernel before, so it is read while that one runs.
    b += slot * slot_stride + tl.arange(0, RANK)[:, None] * (2 * width if GATED else width)
    weights = _read_b(b, projection_of, first, width, slot, COLUMNS)
    if GATED:
        up_weights = _read_b(b + width, projection_of + width, first, width, slot, COLUMNS)
    own = tile * SPLITS * ROWS + tl.arange(0, ROWS)[:, None]
    sums += own * all_ranks + tl.arange(0, RANK)[None, :]
    out += rows * out_stride + columns
    await_inputs(OVERLAP)
    # Rows with no adapter are as they should be, unless they have yet to be gated.
    if tl.max(rows) >= 0 if GATED else slot >= 0:
        wanted = (rows >= 0) & (columns < width)
        adapted = (rows >= 0) & (slot >= 0)
        values = tl.load(out, wanted, 0.0)
        if GATED:
            ups = tl.load(out + width, wanted, 0.0)
        values += _update(sums, ROWS * all_ranks, adapted, weights, SPLITS)
        if GATED:
            ups += _update(sums, ROWS * all_ranks, adapted, up_weights, SPLITS)
            values = activated(values, ups, "silu")
        tl.store(result + rows * result_stride + columns, values, wanted)


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Its adapter slot, and its rows as [ROWS, 1]. It was uploaded before the step began."""
    tiles += tile * (1 + ROWS)
    rows = tl.load(tiles + 1 + tl.arange(0, ROWS)[:, None])
    return tl.load(tiles).to(tl.int64), rows.to(tl.int64)


@triton.jit
def _read_b(
    b: tl.tensor,
    projection_of: tl.tensor,
    first: tl.tensor,
    width: int,
    slot: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Some columns of B, the projection of each, and those of the first and the last."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    return (
        tl.load(b + columns, (columns < width) & (slot >= 0), 0.0),
        tl.load(projection_of + columns, columns < width, 0),
        tl.load(projection_of + first),
        tl.load(projection_of + tl.minimum(first + COLUMNS, width) - 1),
    )


@triton.jit
def _update(
    sums: tl.tensor, split_stride: int, adapted: tl.tensor, weights: tl.tuple, SPLITS: tl.constexpr
) -> tl.tensor:
    """The shrunk rows times some columns of B, which are seldom of more than one projection."""
    b, projections, first, last = weights
    update = tl.zeros((sums.shape[0], b.shape[1]), tl.float32)
    for projection in range(first, last + 1):
        shrunk = tl.zeros(sums.shape, tl.float32)
        for split in tl.static_range(SPLITS):
            shrunk += tl.load(sums + split * split_stride + projection * b.shape[0], adapted, 0.0)
        product = tl.dot(shrunk.to(b.dtype), b, input_precision="ieee")
        update = tl.where(projections == projection, product, update)
    return update
