"""Q and K norms, RoPE and the write to the KV pool in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels import fp8
from gpu_ops.kernels.chips import await_inputs, overlapping
from gpu_ops.torch_ops import Norm


def rotate_and_store(
    qkv: Tensor,
    rotations: Tensor,
    slot_mapping: Tensor,
    keys: Tensor,
    values: Tensor,
    qk_norms: tuple[Norm, Norm] | None,
    kv_scales: Tensor | None = None,
    interleaved: bool = False,
    rotary_size: int | None = None,
    value_norm: bool = False,
) -> Tensor:
    kv_heads, size = keys.shape[2:]
    heads = qkv.shape[1] // size - 2 * kv_heads
    (q_gain, eps), (k_gain, _) = qk_norms or ((None, 0.0), (None, 0.0))
    (keys, mantissa), (values, _) = fp8.as_stored(keys), fp8.as_stored(values)
    _rotate_and_store[(len(qkv),)](
        qkv,
        rotations,
        slot_mapping,
        keys,
        values,
        q_gain,
        k_gain,
        kv_scales,
        eps,
        MANTISSA=mantissa,
        VALUE_NORM=value_norm,
        INTERLEAVED=interleaved,
        TURNED=(rotary_size or size) // 2,
        ROW_STRIDE=qkv.stride(0),
        SLOT_STRIDE=slot_mapping.stride(0),
        TOKEN_STRIDE=keys.stride(1),
        HEADS=heads,
        KV_HEADS=kv_heads,
        HALF=size // 2,
        HEAD_TILE=triton.next_power_of_2(heads),
        KV_TILE=triton.next_power_of_2(kv_heads),
        HALF_TILE=triton.next_power_of_2(size // 2),
        num_warps=8,
        **overlapping(qkv.device),
    )
    return qkv.unflatten(1, (-1, size))[:, :heads]


@triton.jit
def _rotate_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    slot_mapping: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    kv_scales: tl.tensor,
    eps: float,
    MANTISSA: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TURNED: tl.constexpr,  # pairs
    ROW_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, HALF_TILE)[None, :]
    heads, kv_heads = tl.arange(0, HEAD_TILE)[:, None], tl.arange(0, KV_TILE)[:, None]
    in_q, in_kv = (heads < HEADS) & (pairs < HALF), (kv_heads < KV_HEADS) & (pairs < HALF)
    row = qkv + token * ROW_STRIDE
    q = row + heads * 2 * HALF
    k = row + (HEADS + kv_heads) * 2 * HALF
    v = k + KV_HEADS * 2 * HALF + pairs
    await_inputs(OVERLAP)
    slot = tl.load(slot_mapping + token * SLOT_STRIDE).to(tl.int64)
    turn = rotations + (token * HALF + pairs) * 2
    cos, sin = tl.load(turn, pairs < HALF, 0.0), tl.load(turn + 1, pairs < HALF, 0.0)
    v_low, v_high = tl.load(v, in_kv, 0.0), tl.load(v + HALF, in_kv, 0.0)
    if VALUE_NORM:
        v_low, v_high = v_low.to(tl.float32), v_high.to(tl.float32)
        v_gain = tl.rsqrt(tl.sum(v_low * v_low + v_high * v_high, 1) / (2 * HALF) + eps)[:, None]
        v_low, v_high = v_low * v_gain, v_high * v_gain
    q_low, q_high = rotated(q, in_q, cos, sin, q_gain, pairs, eps, HALF, INTERLEAVED, TURNED)
    k_low, k_high = rotated(k, in_kv, cos, sin, k_gain, pairs, eps, HALF, INTERLEAVED, TURNED)
    if kv_scales is not None:
        q_scale = tl.load(kv_scales + heads // (HEADS // KV_HEADS), heads < HEADS, 1.0)
        k_scale = tl.load(kv_scales + kv_heads, kv_heads < KV_HEADS, 1.0)
        v_scale = tl.load(kv_scales + KV_HEADS + kv_heads, kv_heads < KV_HEADS, 1.0)
        q_low, q_high = q_low * q_scale, q_high * q_scale
        k_low, k_high = (
            fp8.encode(k_low / k_scale, MANTISSA),
            fp8.encode(k_high / k_scale, MANTISSA),
        )
        v_low = fp8.encode(v_low.to(tl.float32) / v_scale, MANTISSA)
        v_high = fp8.encode(v_high.to(tl.float32) / v_scale, MANTISSA)
    # Q is rotated in place, and several warps may have read the same element.
    tl.debug_barrier()
    tl.store(q + pairs, q_low, in_q)
    tl.store(q + HALF + pairs, q_high, in_q)
    at = slot * TOKEN_STRIDE + kv_heads * 2 * HALF + pairs
    stored = in_kv & (slot >= 0)
    tl.store(keys + at, k_low, stored)
    tl.store(keys + at + HALF, k_high, stored)
    tl.store(values + at, v_low, stored)
    tl.store(values + at + HALF, v_high, stored)


@triton.jit
def rotated(
    heads: tl.tensor,  # where each starts
    inside: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    pairs: tl.tensor,
    eps: float,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TURNED: tl.constexpr,  # pairs
) -> tl.tuple:
    if INTERLEAVED:
        first, second = 2 * pairs, 2 * pairs + 1
    elif TURNED < HALF:
        first = tl.where(pairs < TURNED, pairs, pairs + TURNED)
        second = tl.where(pairs < TURNED, pairs + TURNED, pairs + HALF)
    else:
        first, second = pairs, pairs + HALF
    low = tl.load(heads + first, inside, 0.0).to(tl.float32)
    high = tl.load(heads + second, inside, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(gain + first, pairs < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(gain + second, pairs < HALF, 0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin
