"""Paged attention with an online softmax, over the work list of `attention/worklist.py`.

A program takes a *group* of query heads that share a KV head, so keys are read once a group. Where
those heads are too many for one program, as a latent's may be, the KV head has several groups.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels import fp8
from gpu_ops.kernels.attention.merge import Partials, merge_in_turn
from gpu_ops.kernels.attention.softmax import absorb, normalized, nothing, pool_constants
from gpu_ops.kernels.chips import await_inputs, overlapping

RECORD = tl.constexpr(8)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MERGED_ELEMENTS = 4096  # A span that merges reads this many floats at a time.


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Operands(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor  # If they are narrower than the keys, they are the keys' first part.
    out: Tensor
    tables: Tensor
    work: Tensor


class Layer(NamedTuple):
    group: int  # the query heads that one program takes
    window: int
    sinks: Tensor | None  # [heads]


def attend_tiles(
    operands: Operands, partials: Partials, layer: Layer, programs: int, tiling: Tiling
) -> None:
    grid = (operands.queries.shape[1] // layer.group, programs)
    constants = _constants(operands, layer, tiling)
    _tiles[grid](*_as_stored(operands), *partials, layer.sinks, **constants)


def attend_spans(
    operands: Operands,
    partials: Partials,
    layer: Layer,
    programs: int,
    tiling: Tiling,
    # [decodes, groups]: spans done so far, zero between launches. With it, the last of a row's
    # spans to finish merges their partials.
    finished: Tensor | None,
) -> None:
    grid = (operands.queries.shape[1] // layer.group, programs)
    constants, group_tile = _constants(operands, layer, tiling), triton.next_power_of_2(layer.group)
    _spans[grid](
        *_as_stored(operands),
        *partials,
        layer.sinks,
        finished,
        GROUP_TILE=group_tile,
        MERGED=max(1, _MERGED_ELEMENTS // group_tile // max(128, constants["SIZE_TILE"])),
        **constants,
    )


def _as_stored(operands: Operands) -> Operands:
    keys, values = fp8.as_stored(operands.keys)[0], fp8.as_stored(operands.values)[0]
    return operands._replace(keys=keys, values=values)


def _constants(operands: Operands, layer: Layer, tiling: Tiling) -> dict[str, Any]:
    _, heads, key_size = operands.queries.shape
    size = operands.values.shape[3]
    return pool_constants(operands.keys, heads) | {
        "HEADS": heads,
        "GROUP": layer.group,
        "SIZE": size,
        "SIZE_TILE": max(16, triton.next_power_of_2(size)),
        "TAIL": key_size - size,
        "TAIL_TILE": max(16, triton.next_power_of_2(key_size - size)),
        "WINDOW": layer.window,
        "QUERY_STRIDE": operands.queries.stride(0),
        "TOKEN_STRIDE": operands.keys.stride(1),
        "TABLE_STRIDE": operands.tables.stride(0),
        "ROWS": tiling.rows,
        "KEYS": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        **overlapping(operands.queries.device),
    }


@triton.jit
def _read_queries(
    starts: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, SIZE_TILE: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, SIZE_TILE)[None, :]
    return tl.load(starts[:, None] + dims, real[:, None] & (dims < SIZE), 0.0)


@triton.jit
def _with_sinks(state: tl.tuple, sinks: tl.tensor, counted: tl.tensor) -> tl.tuple:
    """A sink is a first key whose value is zero. Only one of a row's ranges may count it."""
    total, weight, peak = state
    logits = tl.load(sinks, counted, 0.0).to(tl.float32) * _LOG2_E
    return total, tl.where(counted, 1.0, weight), tl.where(counted, logits, peak)


@triton.jit
def _tiles(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tables: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MANTISSA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    first_head, tile_count = tl.program_id(0) * GROUP, tl.load(work + 1)
    column = tl.program_id(0) // (HEADS // KV_HEADS // GROUP) * (SIZE + TAIL)
    tiles = work + (1 + tl.load(work)) * RECORD
    cut_rows = tiles + tile_count * RECORD
    tokens = tl.arange(0, ROWS) // GROUP
    heads = first_head + tl.arange(0, ROWS) % GROUP
    dims = tl.arange(0, SIZE_TILE)[None, :]
    for index in range(tl.program_id(1), tile_count, tl.num_programs(1)):
        tile = tiles + index * RECORD
        first, count, slot = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        position, begin, end = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
        cut = tl.load(tile + 6)
        real = tokens < count
        inside = real[:, None] & (dims < SIZE)
        listed = cut_rows + 2 * (first + tokens)
        rows = tl.where(cut < 0, first + tokens, tl.load(listed, real & (cut >= 0), 0)).to(tl.int64)
        starts = queries + (rows * QUERY_STRIDE + heads * (SIZE + TAIL))
        q = _read_queries(starts, real, SIZE, SIZE_TILE)
        q_tail = _read_queries(starts + SIZE, real, TAIL, TAIL_TILE) if TAIL else q
        source = (keys + column, values + column, tables + slot * TABLE_STRIDE)
        state, positions = nothing(ROWS, SIZE_TILE), position + tokens
        if sinks is not None:  # They go with the range that holds the rows' own tokens.
            state = _with_sinks(state, sinks + heads, real & (end > position))
        if WINDOW:
            edge = tl.maximum(begin, position + 1 - WINDOW)
        else:
            edge = begin + (tl.minimum(position + 1, end) - begin) // KEYS * KEYS
            state = absorb(
                state, q, positions, source, begin, edge, False,
                SCALE, WINDOW, BLOCK, TOKEN_STRIDE, SIZE, KEYS, MANTISSA, q_tail, TAIL,
            )  # fmt: skip
        state = absorb(
            state, q, positions, source, edge, end, True,
            SCALE, WINDOW, BLOCK, TOKEN_STRIDE, SIZE, KEYS, MANTISSA, q_tail, TAIL,
        )  # fmt: skip
        result, log_sum = normalized(state)
        if cut < 0:
            tl.store((out + (rows * HEADS + heads) * SIZE)[:, None] + dims, result, inside)
        else:
            at = (tl.load(listed + 1, real, 0) + cut) * HEADS + heads
            tl.store(partials + at[:, None] * SIZE + dims, result, inside)
            tl.store(log_sums + at, log_sum, real)


@triton.jit
def _spans(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tables: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    finished: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_TILE: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MANTISSA: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    MERGED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # The work list was written before the step's first kernel, so reading it needn't wait.
    span = work + (1 + tl.program_id(1)) * RECORD
    span_count, row, slot = tl.load(work), tl.load(span), tl.load(span + 1)
    begin, end, partial = tl.load(span + 2), tl.load(span + 3), tl.load(span + 4)
    cut, cuts, first_partial = tl.load(span + 5), tl.load(span + 6), tl.load(span + 7)
    await_inputs(OVERLAP)
    if tl.program_id(1) >= span_count:
        return
    first_head = tl.program_id(0) * GROUP
    column = tl.program_id(0) // (HEADS // KV_HEADS // GROUP) * (SIZE + TAIL)
    source = (keys + column, values + column, tables + slot * TABLE_STRIDE)
    if WINDOW:
        # The row's spans share out its window instead. The last of them ends at its own token.
        length = tl.load(span + (cuts - 1 - cut) * RECORD + 3)
        seen = tl.minimum(length, WINDOW)
        share = tl.cdiv(seen, cuts * KEYS) * KEYS
        begin = length - seen + cut * share
        end = tl.minimum(begin + share, length)
    heads, real = first_head + tl.arange(0, ROWS), tl.arange(0, ROWS) < GROUP
    dims = tl.arange(0, SIZE_TILE)[None, :]
    inside = real[:, None] & (dims < SIZE)
    starts = queries + row * QUERY_STRIDE + heads * (SIZE + TAIL)
    q = _read_queries(starts, real, SIZE, SIZE_TILE)
    q_tail = _read_queries(starts + SIZE, real, TAIL, TAIL_TILE) if TAIL else q
    state = nothing(ROWS, SIZE_TILE)
    if sinks is not None:
        state = _with_sinks(state, sinks + heads, real & (cut == 0))
    state = absorb(
        state, q, tl.zeros((ROWS,), tl.int32) + end, source, begin, end, True,
        SCALE, 0, BLOCK, TOKEN_STRIDE, SIZE, KEYS, MANTISSA, q_tail, TAIL,
    )  # fmt: skip
    result, log_sum = normalized(state)
    out += row * HEADS * SIZE
    if partial < 0:
        tl.store(out + heads[:, None] * SIZE + dims, result, inside)
    else:
        at = partial * HEADS + heads
        tl.store(partials + at[:, None] * SIZE + dims, result, inside)
        tl.store(log_sums + at, log_sum, real)
        if finished is not None:
            tl.debug_barrier()
            counter = finished + row * (HEADS // GROUP) + tl.program_id(0)
            if tl.atomic_add(counter, 1, sem="acq_rel") == cuts - 1:
                tl.store(counter, 0)
                # Before its spans' partials come those of a shared prefix's tiles.
                count = partial - cut + cuts - first_partial
                merge_in_turn(
                    partials, log_sums, out, first_partial, count, first_head,
                    HEADS, GROUP, SIZE, SIZE_TILE, GROUP_TILE, MERGED,
                )  # fmt: skip
