"""RMS normalization, gates, the soft cap and conversion to FP8, each in one pass."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from contracts.router_config import SWIGLU_ALPHA, SWIGLU_LIMIT
from gpu_ops.kernels.chips import await_inputs, overlapping
from gpu_ops.torch_ops import Norm, Term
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


def add_normalized(
    x: Tensor, terms: Sequence[Term], norm: Norm, scalar: Tensor | None = None
) -> Tensor:
    tile = triton.next_power_of_2(x.shape[1])
    arguments = []
    for term, own_norm in (*terms, (None, None))[:2]:
        arguments += [term, *(own_norm or (None, 0.0))]
    _add_normalized[(len(x),)](
        x,
        *arguments,
        *norm,
        scalar,
        x.shape[1],
        tile,
        num_warps=min(max(tile // 256, 1), 16),
        **overlapping(x.device),
    )
    return x


def soft_cap(logits: Tensor, cap: float) -> None:
    rows, size = logits.shape
    _soft_cap[(rows, triton.cdiv(size, _GATE_TILE))](
        logits, float(cap), size, _GATE_TILE, **overlapping(logits.device)
    )


def gate(gate_up: Tensor, gelu: bool = False) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[(rows, triton.cdiv(size, _GATE_TILE))](
        gate_up, out, size, _GATE_TILE, "gelu" if gelu else "silu", **overlapping(out.device)
    )
    return out


def sigmoid_gate(values: Tensor, gates: Tensor) -> Tensor:
    rows, size = values.shape
    strides = values.stride(0), gates.stride(0)
    _sigmoid_gate[(rows, triton.cdiv(size, _GATE_TILE))](
        values, gates, *strides, size, _GATE_TILE, **overlapping(values.device)
    )
    return values


def gate_rows(values: Tensor, x: Tensor, norm: Norm, weight: Tensor) -> Tensor:
    sizes = values.shape[1], x.shape[1]
    tiles = map(triton.next_power_of_2, sizes)
    _gate_rows[(len(x),)](values, x, *norm, weight, *sizes, *tiles, **overlapping(x.device))
    return values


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
    if OVERLAP:  # This is so short that the product after it should be reading its weights by now.
        gdc_launch_dependents()
    await_inputs(OVERLAP)
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    if gain is not None:
        row = normalized(row, gains, eps, SIZE)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(row)), 1e-10) / _FP8_LARGEST
        tl.store(scales + tl.program_id(0), scale)
        row *= 1 / scale
    tl.store(out + at, row, inside)


@triton.jit
def _add_normalized(
    x: tl.tensor,
    first: tl.tensor,
    first_gain: tl.tensor,
    first_eps: float,
    second: tl.tensor,
    second_gain: tl.tensor,
    second_eps: float,
    gain: tl.tensor,
    eps: float,
    scalar: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    # The weights come from memory and not the cache, so they are read while the last kernel ends.
    gains = tl.load(gain + columns, inside, 0.0).to(tl.float32)
    if first_gain is not None:
        first_gains = tl.load(first_gain + columns, inside, 0.0).to(tl.float32)
    if second_gain is not None:
        second_gains = tl.load(second_gain + columns, inside, 0.0).to(tl.float32)
    factor = 1.0 if scalar is None else tl.load(scalar).to(tl.float32)
    await_inputs(OVERLAP)
    stream = tl.load(x + at, inside, 0.0).to(tl.float32)
    total = tl.load(first + at, inside, 0.0).to(tl.float32)
    if second is not None:
        term = tl.load(second + at, inside, 0.0).to(tl.float32)
    if first_gain is not None:
        total = normalized(total, first_gains, first_eps, SIZE)
    if second_gain is not None:
        term = normalized(term, second_gains, second_eps, SIZE)
    if second is not None:
        total += term
    tl.store(x + at, (stream + normalized(total, gains, eps, SIZE)) * factor, inside)


@triton.jit
def normalized(row: tl.tensor, gains: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tensor:
    """`row` is float32, and zero past its `SIZE`."""
    return row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains


@triton.jit
def _soft_cap(
    logits: tl.tensor, cap: float, SIZE: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at = logits + tl.program_id(0).to(tl.int64) * SIZE + columns
    await_inputs(OVERLAP)
    values = tl.load(at, columns < SIZE, 0.0).to(tl.float32)
    tl.store(at, cap * (2 * tl.sigmoid(values * (2 / cap)) - 1), columns < SIZE)  # tanh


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


@triton.jit
def _sigmoid_gate(
    values: tl.tensor,
    gates: tl.tensor,
    VALUES_STRIDE: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = values + row * VALUES_STRIDE + columns, columns < SIZE
    await_inputs(OVERLAP)
    logits = tl.load(gates + row * GATES_STRIDE + columns, inside, 0.0).to(tl.float32)
    tl.store(at, tl.load(at, inside, 0.0) * tl.sigmoid(logits), inside)


@triton.jit
def _gate_rows(
    values: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    eps: float,
    weight: tl.tensor,
    SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, columns, inputs = (
        tl.program_id(0).to(tl.int64),
        tl.arange(0, TILE),
        tl.arange(0, INPUT_TILE),
    )
    weights = tl.load(weight + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    weights *= tl.load(gain + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    await_inputs(OVERLAP)
    at = values + row * SIZE + columns
    ungated = tl.load(at, columns < SIZE, 0.0)
    token = tl.load(x + row * INPUTS + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    logit = tl.sum(token * weights) * tl.rsqrt(tl.sum(token * token) / INPUTS + eps)
    tl.store(at, ungated * tl.sigmoid(logit), columns < SIZE)
