"""RMS normalization and the gated activation, each in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels.launch import await_inputs, overlapping
from gpu_ops.torch_ops import Norm

_GATE_TILE = 2048


def normalize(x: Tensor, norm: Norm) -> Tensor:
    rows, size = x.shape
    out = x.new_empty(rows, size)
    tile = triton.next_power_of_2(size)
    warps = min(max(tile // 512, 1), 16)
    _normalize[(rows,)](
        x, norm.gain, out, norm.eps, size, tile, num_warps=warps, **overlapping(x.device)
    )
    return out


def gate(gate_up: Tensor) -> Tensor:
    rows, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, size)
    _gate[(rows, triton.cdiv(size, _GATE_TILE))](
        gate_up, out, size, _GATE_TILE, **overlapping(out.device)
    )
    return out


@triton.jit
def _normalize(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < SIZE
    at = tl.program_id(0).to(tl.int64) * SIZE + columns
    gains = tl.load(gain + columns, inside).to(tl.float32)
    await_inputs(OVERLAP)
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains, inside)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    await_inputs(OVERLAP)
    gates = tl.load(gate_up + row * 2 * SIZE + columns, inside, 0.0).to(tl.float32)
    ups = tl.load(gate_up + (row * 2 + 1) * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, gates * tl.sigmoid(gates) * ups, inside)
