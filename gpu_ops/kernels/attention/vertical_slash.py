"""Sparse prefill: scoring columns and diagonals, and attending to the kept ones.

Counted back from a tile's last query, the keys of the kept diagonals are the same for every tile.
So each head has one list of those distances, and one of columns, however many tiles there are.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels import fp8
from gpu_ops.kernels.attention.paged import Tiling
from gpu_ops.kernels.attention.softmax import (
    NONE,
    absorb,
    fold,
    normalized,
    nothing,
    offsets_of,
    pool_constants,
    read,
)
from gpu_ops.kernels.attention.three_parts import part_keys

_SPAN = 4096  # keys that one program scores


class Pattern(NamedTuple):
    """Lists hold indices in a flattened [heads, width] mask. Edges are [heads, tiles, 4]."""

    columns: Tensor
    column_edges: Tensor
    distances: Tensor
    distance_edges: Tensor
    covered: Tensor  # the mask of the distances


def scores(
    probes: Tensor, keys: Tensor, table: Tensor, end: int, chunk: int
) -> tuple[Tensor, Tensor]:
    (_, count, heads, _), spans = probes.shape, triton.cdiv(end, _SPAN)
    rows = max(64, triton.next_power_of_2(count))
    columns, diagonals = probes.new_zeros(2, heads, end, dtype=torch.float32)
    log_sums = columns.new_empty(heads, spans, rows)
    for totals_known in (False, True):
        _score[(heads, spans)](
            *(probes, fp8.as_stored(keys)[0], table, log_sums, columns, diagonals, count, end),
            TOTALS_KNOWN=totals_known,
            CHUNK=chunk,
            SPAN=_SPAN,
            ROWS=rows,
            num_stages=5 if keys.element_size() < 4 else 1,
            **pool_constants(keys, heads),
        )
        if not totals_known:
            log_sums = (log_sums * math.log(2)).logsumexp(1) / math.log(2)
    return columns, diagonals


def attend(
    queries: Tensor,  # [3, rows, heads, head size]
    pool: tuple[Tensor, Tensor, Tensor],  # keys, values, the request's block table
    out: Tensor,
    pattern: Pattern,
    start: int,
    tiling: Tiling,
) -> None:
    (keys, values, table), (_, count, heads, _) = pool, queries.shape
    _sparse[(triton.cdiv(count, tiling.rows), heads)](
        *(queries, fp8.as_stored(keys)[0], fp8.as_stored(values)[0], table, out),
        *(*pattern, start, count),
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pool_constants(keys, heads),
    )


@triton.jit(
    do_not_specialize=["count", "end"], do_not_specialize_on_alignment=["table", "diagonals"]
)
def _score(
    probes: tl.tensor,
    keys: tl.tensor,
    table: tl.tensor,
    log_sums: tl.tensor,
    columns: tl.tensor,
    diagonals: tl.tensor,
    count: int,
    end: int,
    TOTALS_KNOWN: tl.constexpr,  # the first pass finds each probe's log-sum-exp
    CHUNK: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    MANTISSA: tl.constexpr,
) -> None:
    head, low = tl.program_id(0), tl.program_id(1) * SPAN
    rows, dims, first = tl.arange(0, ROWS), tl.arange(0, SIZE_TILE)[None, :], end - count
    keys += head // GROUP * SIZE
    weight, peak = tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), NONE, tl.float32)
    if TOTALS_KNOWN:
        peak = tl.load(log_sums + head * ROWS + rows, rows < count, -NONE)
    for part in range(3):
        begin, stop = part_keys(part, first, low, tl.minimum(low + SPAN, end), CHUNK)
        at = ((part * count + rows) * KV_HEADS * GROUP + head) * SIZE
        q = tl.load(probes + at[:, None] + dims, (rows < count)[:, None] & (dims < SIZE), 0.0)
        for start in range(begin, stop, ROWS):
            key = start + rows
            offsets = offsets_of(table, tl.minimum(key, stop - 1), BLOCK, KV_HEADS * SIZE) + dims
            k = read(keys + offsets, q, SIZE, MANTISSA)
            logits = tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE
            visible = key[None, :] <= tl.minimum(first + rows, stop - 1)[:, None]
            logits = tl.where(visible, logits, float("-inf"))
            if TOTALS_KNOWN:
                shares = tl.exp2(logits - peak[:, None])
                tl.store(columns + head * end + key, tl.sum(shares, 0), key < stop)
                # Turning each row by its number puts a diagonal, and one that wraps, in a column.
                ahead = rows[:, None] - rows[None, :]
                turned = tl.gather(shares, (ahead + ROWS) % ROWS, 1)
                for wrapped in tl.static_range(2):
                    sums = tl.sum(tl.where((ahead < 0) == wrapped, turned, 0.0), 0)
                    diagonal = first - start + rows - wrapped * ROWS
                    real = (diagonal >= 0) & (diagonal < end)
                    tl.atomic_add(diagonals + head * end + diagonal, sums, real, sem="relaxed")
            else:
                new_peak = tl.maximum(peak, tl.max(logits, 1))
                weight *= tl.exp2(peak - new_peak)
                weight += tl.sum(tl.exp2(logits - new_peak[:, None]), 1)
                peak = new_peak
    if not TOTALS_KNOWN:
        at = (head * tl.num_programs(1) + tl.program_id(1)) * ROWS + rows
        tl.store(log_sums + at, peak + tl.log2(tl.maximum(weight, 1e-30)))


@triton.jit(do_not_specialize=["start", "count"], do_not_specialize_on_alignment=["table"])
def _sparse(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    column_edges: tl.tensor,
    distances: tl.tensor,
    distance_edges: tl.tensor,
    covered: tl.tensor,
    start: int,
    count: int,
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
    tile, head, end = tl.program_id(0), tl.program_id(1), start + count
    rows, dims = tile * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE_TILE)[None, :]
    inside = (rows < count)[:, None] & (dims < SIZE)
    at = ((rows * KV_HEADS * GROUP + head) * SIZE)[:, None] + dims
    keys, values = keys + head // GROUP * SIZE, values + head // GROUP * SIZE
    # The tile's own keys are always kept, and only they need a causal mask.
    first = start + tile * ROWS
    state = absorb(
        nothing(ROWS, SIZE_TILE), tl.load(queries + at, inside, 0.0), start + rows,
        (keys, values, table), first, tl.minimum(first + ROWS, end), True,
        SCALE, 0, BLOCK, KV_HEADS * SIZE, SIZE, KEYS, MANTISSA,
    )  # fmt: skip
    last = head * (end + ROWS) + first + ROWS - 1  # a key's index in `covered` is this less the key
    for part in range(3):
        q = tl.load(queries + part * count * KV_HEADS * GROUP * SIZE + at, inside, 0.0)
        edge = (head * tl.num_programs(0) + tile) * 4 + part
        for by_column in tl.static_range(2):
            if by_column:
                low, high = tl.load(column_edges + edge + 1), tl.load(column_edges + edge)
            else:
                low, high = tl.load(distance_edges + edge), tl.load(distance_edges + edge + 1)
            for index in range(low, high, KEYS):
                entry = index + tl.arange(0, KEYS)
                wanted = entry < high
                if by_column:
                    key = tl.load(columns + tl.minimum(entry, high - 1)) - head * end
                    wanted &= tl.load(covered + last - key) == 0  # no key counts twice
                else:
                    key = last - tl.load(distances + tl.minimum(entry, high - 1))
                offsets = offsets_of(table, key, BLOCK, KV_HEADS * SIZE) + dims
                k, v = (
                    read(keys + offsets, q, SIZE, MANTISSA),
                    read(values + offsets, q, SIZE, MANTISSA),
                )
                logits = tl.dot(q, tl.trans(k), input_precision="ieee")
                state = fold(state, tl.where(wanted[None, :], logits, float("-inf")), v, SCALE)
    tl.store(out + at, normalized(state)[0], inside)
