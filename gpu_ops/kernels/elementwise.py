"""RMS normalization, the gated activation and conversion to FP8, each in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from contracts.router_config import SWIGLU_ALPHA, SWIGLU_LIMIT
from gpu_ops.kernels.chips import await_inputs, overlapping
from gpu_ops.torch_ops import Norm
from gpu_ops.weight_layout import FP8_LARGEST

_GATE_TILE = 2048
_FP8_LARGEST = tl.constexpr(FP8_LARGEST)
_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    _by_row(x, norm, out, None)
    return out


def to_fp8(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    _by_row(x, norm, out, scales)
    return out, scales


def _by_row(x: Tensor, norm: Norm | None, out: Tensor, scales: Tensor | None) -> None:
    (rows, size), (gain, eps) = x.shape, norm or (None, 0.0)
    tile = triton.next_power_of_2(size)
    warps = min(max(tile // 512, 1), 16)
    _normalize[(rows,)](
        x, gain, out, scales, eps, size, tile, num_warps=warps, **overlapping(x.device)
    )


def gate(gate_up: Tensor, gelu: bool = False) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[(rows, triton.cdiv(size, _GATE_TILE))](
        gate_up, out, size, _GATE_TILE, "gelu" if gelu else "silu", **overlapping(out.device)
    )
    return out


@triton.jit
def _normalize(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    if gain is not None:
        gains = tl.load(gain + columns, inside, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if gain is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)), 1e-10) / _FP8_LARGEST
        tl.store(scales + tl.program_id(0), scale)
        row *= 1 / scale
    tl.store(out + at, row, inside)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    await_inputs(OVERLAP)
    gates = tl.load(gate_up + row * 2 * SIZE + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up + (row * 2 + 1) * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, activated(gates, ups, ACTIVATION), inside)


@triton.jit
def activated(gates: tl.tensor, ups: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`contracts/router_config.py` defines each activation."""
    if ACTIVATION == "gelu":  # Its (1 + tanh(y)) / 2 is sigmoid(2y).
        argument = 1.5957691216 * (gates + 0.044715 * gates * gates * gates)
    elif ACTIVATION == "clamped_swiglu":
        gates = tl.minimum(gates, _LIMIT, tl.PropagateNan.ALL)
        ups = tl.clamp(ups, -_LIMIT, _LIMIT) + 1
        argument = _ALPHA * gates
    else:
        argument = gates
    return gates * tl.sigmoid(argument) * ups
