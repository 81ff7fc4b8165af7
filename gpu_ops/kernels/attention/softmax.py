"""The online softmax over paged keys that the attention kernels share. Scores are in base 2."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels import fp8

NONE = tl.constexpr(-1e30)  # a finite stand-in for -inf, so that empty rows make no NaN


def pool_constants(keys: Tensor, heads: int) -> dict[str, Any]:
    _, block_size, kv_heads, size = keys.shape
    return {
        "SCALE": math.log2(math.e) / math.sqrt(size),
        "BLOCK": block_size,
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "SIZE": size,
        "SIZE_TILE": max(16, triton.next_power_of_2(size)),
        "MANTISSA": fp8.as_stored(keys)[1],
    }


@triton.jit
def offsets_of(
    table: tl.tensor, positions: tl.tensor, BLOCK: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """A column of where each token starts in the pool."""
    slot_mapping = tl.load(table + positions // BLOCK) * BLOCK + positions % BLOCK
    return slot_mapping.to(tl.int64)[:, None] * STRIDE


@triton.jit
def read(source: tl.tensor, q: tl.tensor, SIZE: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """Keys or values, with the width and the type of `q`."""
    if q.shape[1] == SIZE:
        stored = tl.load(source)
    else:
        stored = tl.load(source, tl.arange(0, q.shape[1])[None, :] < SIZE, 0)
    return fp8.decode(stored, q.dtype, MANTISSA)


@triton.jit
def fold(state: tl.tuple, scores: tl.tensor, v: tl.tensor, SCALE: tl.constexpr) -> tl.tuple:
    total, weight, peak = state
    new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
    shares = tl.exp2(scores * SCALE - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    weight = weight * decay + tl.sum(shares, 1)
    total = tl.dot(shares.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
    return total, weight, new_peak


@triton.jit
def absorb(
    state: tl.tuple,  # (weighted sum of values, sum of weights, largest score) for each row
    q: tl.tensor,
    positions: tl.tensor,
    source: tl.tuple,  # (keys, values, block table), at this KV head and this request
    begin: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,  # if not, every row sees every key, and the range is whole tiles
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,  # between tokens in the pool
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    MANTISSA: tl.constexpr,
    # A latent is its value and then a tail of TAIL more, which only the scores use.
    q_tail: tl.tensor = None,
    TAIL: tl.constexpr = 0,
) -> tl.tuple:
    keys, values, table = source
    dims = tl.arange(0, q.shape[1])[None, :]
    for start in range(begin, end, KEYS):
        at = start + tl.arange(0, KEYS)
        # Past the end, the last key is read again: unused entries may hold NaN.
        real = tl.minimum(at, end - 1) if MASKED else at
        offsets = offsets_of(table, real, BLOCK, STRIDE)
        k = read(keys + (offsets + dims), q, SIZE, MANTISSA)
        v = k if TAIL else read(values + (offsets + dims), q, SIZE, MANTISSA)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if TAIL:
            tail_dims = SIZE + tl.arange(0, q_tail.shape[1])[None, :]
            k_tail = read(keys + (offsets + tail_dims), q_tail, TAIL, MANTISSA)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        if MASKED:
            visible = at[None, :] <= tl.minimum(positions, end - 1)[:, None]
            if WINDOW:
                visible &= at[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        state = fold(state, scores, v, SCALE)
    return state


@triton.jit
def nothing(ROWS: tl.constexpr, SIZE_TILE: tl.constexpr) -> tl.tuple:
    total = tl.zeros((ROWS, SIZE_TILE), tl.float32)
    return total, tl.zeros((ROWS,), tl.float32), tl.full((ROWS,), NONE, tl.float32)


@triton.jit
def normalized(state: tl.tuple) -> tl.tuple:
    total, weight, peak = state
    weight = tl.maximum(weight, 1e-30)
    return total * (1 / weight)[:, None], peak + tl.log2(weight)
