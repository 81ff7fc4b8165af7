"""Merging the partial results of rows whose keys `attention/worklist.py` has cut into ranges.

`merge` is a kernel of its own so that many processors share one row: with a single KV head, a long
decode leaves hundreds of partials.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels.attention.softmax import NONE, normalized, nothing
from gpu_ops.kernels.chips import await_inputs, chip, overlapping

_MERGE_RECORD = tl.constexpr(3)  # (row, first partial, partials)
# A program reads this many floats at a time, which in a shallow merge are of 8 partials.
_DEEP_ELEMENTS, _SHALLOW_ELEMENTS, _SHALLOW_DEPTH = 2048, 4096, 8
_MIN_DIMS = 8  # Fewer floats would not fill a sector of the cache.
_PROGRAMS_PER_PROCESSOR = 4


class Partials(NamedTuple):
    values: Tensor  # [partials, heads, head size], each normalized
    log_sums: Tensor  # [partials, heads]


def merge(partials: Partials, work: Tensor, out: Tensor, most_partials: int) -> None:
    """Write the listed rows of `out`. A row with `most_partials` is read in about one round."""
    rows, heads, size = out.shape
    size_tile = triton.next_power_of_2(size)
    deep_depth = min(triton.next_power_of_2(most_partials), _DEEP_ELEMENTS // _MIN_DIMS)
    deep_dims = min(size_tile, _DEEP_ELEMENTS // deep_depth)
    shallow_heads = max(1, _SHALLOW_ELEMENTS // _SHALLOW_DEPTH // size_tile)
    most_programs = _PROGRAMS_PER_PROCESSOR * chip(out.device).processors
    programs = min(rows * heads * triton.cdiv(size, deep_dims), most_programs)
    _merge[(programs,)](
        *partials,
        work,
        out,
        HEADS=heads,
        SIZE=size,
        DEEP_DEPTH=deep_depth,
        DEEP_DIMS=deep_dims,
        SHALLOW_DEPTH=_SHALLOW_DEPTH,
        SHALLOW_HEADS=min(shallow_heads, triton.next_power_of_2(heads)),
        SHALLOW_DIMS=size_tile,
        **overlapping(out.device),
    )


@triton.jit
def _merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    work: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DEEP_DEPTH: tl.constexpr,
    DEEP_DIMS: tl.constexpr,
    SHALLOW_DEPTH: tl.constexpr,
    SHALLOW_HEADS: tl.constexpr,
    SHALLOW_DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # The work list was written before the step's first kernel, so reading it needn't wait.
    deep_count, shallow_count = tl.load(work + 2), tl.load(work + 3)
    deep = work + tl.load(work + 4)
    shallow = deep + deep_count * _MERGE_RECORD
    _merge_rows(
        partials, log_sums, out, deep, deep_count,
        HEADS, SIZE, DEEP_DEPTH, 1, DEEP_DIMS, OVERLAP,
    )  # fmt: skip
    _merge_rows(
        partials, log_sums, out, shallow, shallow_count,
        HEADS, SIZE, SHALLOW_DEPTH, SHALLOW_HEADS, SHALLOW_DIMS, OVERLAP,
    )  # fmt: skip
    # A program with nothing to merge must wait too, since the next kernel waits only for this one.
    await_inputs(OVERLAP)


@triton.jit
def _merge_rows(
    partials: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    record_count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each row is shared out in slices, which are read as [DEPTH, HEAD_TILE, DIM_TILE]."""
    DIM_SLICES: tl.constexpr = (SIZE + DIM_TILE - 1) // DIM_TILE
    SLICES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE * DIM_SLICES
    for item in tl.range(tl.program_id(0), record_count * SLICES, tl.num_programs(0), num_stages=1):
        record = records + item // SLICES * _MERGE_RECORD
        row, first, count = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        heads = item % SLICES // DIM_SLICES * HEAD_TILE + tl.arange(0, HEAD_TILE)[None, :, None]
        dims = item % DIM_SLICES * DIM_TILE + tl.arange(0, DIM_TILE)[None, None, :]
        await_inputs(OVERLAP)
        total = tl.zeros((1, HEAD_TILE, DIM_TILE), tl.float32)
        weight = tl.zeros((1, HEAD_TILE, 1), tl.float32)
        peak = tl.full((1, HEAD_TILE, 1), NONE, tl.float32)
        for start in tl.range(0, count, DEPTH, num_stages=1):
            index = start + tl.arange(0, DEPTH)[:, None, None]
            present = (index < count) & (heads < HEADS)
            at = (first + index) * HEADS + heads
            # The loads pass by the L1 cache, which may hold an earlier layer's partials.
            logs = tl.load(log_sums + at, present, float("-inf"), cache_modifier=".cg")
            parts = tl.load(
                partials + at * SIZE + dims, present & (dims < SIZE), 0.0, cache_modifier=".cg"
            )
            new_peak = tl.maximum(peak, tl.max(logs, 0, keep_dims=True))
            shares, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
            weight = weight * decay + tl.sum(shares, 0, keep_dims=True)
            total = total * decay + tl.sum(parts * shares, 0, keep_dims=True)
            peak = new_peak
        targets = out + (row.to(tl.int64) * HEADS + heads) * SIZE + dims
        tl.store(targets, total / tl.maximum(weight, 1e-30), (heads < HEADS) & (dims < SIZE))


@triton.jit
def merge_in_turn(
    partials: tl.tensor,
    log_sums: tl.tensor,
    row_out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    first_head: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    MERGED: tl.constexpr,  # partials at a time
) -> None:
    """One program merges a row's group of heads, which saves a launch while it has few partials."""
    heads = first_head + tl.arange(0, GROUP_TILE)
    real = tl.arange(0, GROUP_TILE) < GROUP
    dims = tl.arange(0, SIZE_TILE)[None, :]
    total, weight, peak = nothing(GROUP_TILE, SIZE_TILE)
    for start in tl.range(0, count, MERGED, num_stages=1):
        index = start + tl.arange(0, MERGED)[:, None]
        present = (index < count) & real[None, :]
        at = (first + index) * HEADS + heads[None, :]
        # Other processors wrote these, so the reads go past this one's cache.
        logs = tl.load(log_sums + at, present, float("-inf"), cache_modifier=".cg")
        parts = tl.load(
            partials + at[:, :, None] * SIZE + dims[None, :, :],
            present[:, :, None] & (dims[None, :, :] < SIZE),
            0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(logs, 0))
        shares, decay = tl.exp2(logs - new_peak[None, :]), tl.exp2(peak - new_peak)
        weight = weight * decay + tl.sum(shares, 0)
        total = total * decay[:, None] + tl.sum(parts * shares[:, :, None], 0)
        peak = new_peak
    result, _ = normalized((total, weight, peak))
    tl.store(row_out + heads[:, None] * SIZE + dims, result, real[:, None] & (dims < SIZE))
