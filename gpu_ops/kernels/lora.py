"""LoRA in two launches for each matrix: rows shrink through A, then expand through B.

A program takes a tile of rows that have the same adapter. A has so few outputs that programs must
share out its inputs too, and the second kernel adds up their sums. That needs no atomics, so
results repeat, and don't depend on the other rows of the step.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels.chips import await_inputs, chip, overlapping
from gpu_ops.kernels.elementwise import activated
from gpu_ops.lora import TILE_ROWS, Lora

# These were the fastest on an H100, at rank 16. Higher ranks take the same bytes at a time.
_SPLIT_RANKS = 64  # A higher rank has enough programs with fewer splits of A's inputs.
_DEPTH_BYTES = 256  # of each row of A, at a time
_MOST_COLUMNS, _B_TILE_BYTES = 128, 8192
_EXPANDING_PROGRAMS = 4  # for each processor


def add_lora(out: Tensor, x: Tensor, lora: Lora, gated: bool = False) -> Tensor:
    return _expanded(out, _shrunk(x, lora), lora, gated)


def add_lora_beside(product: Callable[[], Tensor], x: Tensor, lora: Lora, gated: bool) -> Tensor:
    """The same for the result of `product`, which runs while a second stream shrinks."""
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    out = product()
    with torch.cuda.stream(side):
        sums = _shrunk(x, lora)
    main.wait_stream(side)
    return _expanded(out, sums, lora, gated)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)


def _shrunk(x: Tensor, lora: Lora) -> Tensor:
    """float32 [tiles, splits, rows of a tile, the ranks of all projections]."""
    rank, (ranks, inputs) = lora.b.shape[1], lora.a.shape[1:]
    tile_count, splits = lora.batch.tile_count(len(x)), max(1, _SPLIT_RANKS // rank)
    sums = x.new_empty(tile_count, splits, TILE_ROWS, ranks, dtype=torch.float32)
    rank_tile = min(rank, 32)
    _shrink[(ranks // rank_tile, splits, tile_count)](
        *(x, lora.a, lora.batch.tiles, sums, x.stride(0), lora.a.stride(0), inputs, ranks),
        RANKS=rank_tile,
        DEPTH=_DEPTH_BYTES // x.itemsize,
        ROWS=TILE_ROWS,
        SPLITS=splits,
        num_warps=2,
        num_stages=5,
        **overlapping(x.device),
    )
    return sums


def _expanded(out: Tensor, sums: Tensor, lora: Lora, gated: bool) -> Tensor:
    (rank, outputs), (tile_count, splits, _, ranks) = lora.b.shape[1:], sums.shape
    width = outputs // 2 if gated else outputs
    result = out.new_empty(len(out), width) if gated else out
    columns = max(16, min(_MOST_COLUMNS, _B_TILE_BYTES // (rank * out.itemsize)))
    pieces = triton.cdiv(width, columns)
    turns = triton.cdiv(pieces * tile_count, _EXPANDING_PROGRAMS * chip(out.device).processors)
    _expand[(triton.cdiv(pieces, turns), tile_count)](
        *(sums, lora.b, lora.projection_of, lora.batch.tiles, out, result),
        *(out.stride(0), result.stride(0), lora.b.stride(0), width, ranks, turns),
        GATED=gated,
        RANK=rank,
        COLUMNS=columns,
        ROWS=TILE_ROWS,
        SPLITS=splits,
        num_stages=3 if rank <= 128 else 1,  # More wouldn't fit in a small GPU's shared memory.
        **overlapping(out.device),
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


@triton.jit(do_not_specialize=["turns"])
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
    turns: int,  # in each of which a program takes COLUMNS
    GATED: tl.constexpr,
    RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, tile = tl.program_id(0) * turns * COLUMNS, tl.program_id(1)
    end = tl.minimum(first + turns * COLUMNS, width)
    slot, rows = _read_tile(tiles, tile, ROWS)
    b += slot * slot_stride + tl.arange(0, RANK)[:, None] * (2 * width if GATED else width)
    own = tile * SPLITS * ROWS + tl.arange(0, ROWS)[:, None]
    sums += own * all_ranks + tl.arange(0, RANK)[None, :]
    out += rows * out_stride
    result += rows * result_stride
    # The columns are seldom of more than one projection, and a gate's never are.
    first_projection = tl.load(projection_of + first)
    last_projection = tl.load(projection_of + end - 1)
    if GATED:
        up_projection = tl.load(projection_of + width)
    # Rows with no adapter are as they should be, unless they have yet to be gated.
    has_work = tl.max(rows) >= 0 if GATED else slot >= 0
    adapted = (rows >= 0) & (slot >= 0)
    await_inputs(OVERLAP)
    if has_work:
        for projection in range(first_projection, last_projection + 1):
            shrunk = _added_up(sums + projection * RANK, ROWS * all_ranks, adapted, SPLITS)
            if GATED:
                up_shrunk = _added_up(
                    sums + up_projection * RANK, ROWS * all_ranks, adapted, SPLITS
                )
            for start in range(first, end, COLUMNS):
                columns = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
                inside = columns < width
                weights = tl.load(b + columns, inside & (slot >= 0), 0.0)
                values = tl.load(out + columns, inside & (rows >= 0), 0.0).to(tl.float32)
                if GATED:
                    up_weights = tl.load(b + width + columns, inside & (slot >= 0), 0.0)
                    ups = tl.load(out + width + columns, inside & (rows >= 0), 0.0).to(tl.float32)
                    ups = tl.dot(
                        up_shrunk.to(weights.dtype), up_weights, ups, input_precision="ieee"
                    )
                else:
                    is_own = tl.load(projection_of + columns, inside, 0) == projection
                    weights = tl.where(is_own, weights, tl.zeros_like(weights))
                values = tl.dot(shrunk.to(weights.dtype), weights, values, input_precision="ieee")
                if GATED:
                    values = activated(values, ups, "silu")
                tl.store(result + columns, values, inside & (rows >= 0))
            tl.debug_barrier()  # The next projection reads what this one has stored.


@triton.jit
def _read_tile(tiles: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Its adapter slot, and its rows as [ROWS, 1]. It was uploaded before the step began."""
    tiles += tile * (1 + ROWS)
    rows = tl.load(tiles + 1 + tl.arange(0, ROWS)[:, None])
    return tl.load(tiles).to(tl.int64), rows.to(tl.int64)


@triton.jit
def _added_up(
    sums: tl.tensor, split_stride: int, adapted: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    shrunk = tl.zeros(sums.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        shrunk += tl.load(sums + split * split_stride, adapted, 0.0)
    return shrunk
