"""One token's matrix product, with the norm before it and the gate or residual after it fused in.

The time is all in reading the weights, so each program streams a few whole rows of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels.launch import await_inputs, overlapping
from gpu_ops.torch_ops import Linear, Norm


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def matvec(
    x: Tensor,
    linear: Linear,
    norm: Norm | None = None,
    gated: bool = False,
    onto: Tensor | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    outputs, inputs = linear.weight.shape
    outputs //= 2 if gated else 1
    out = x.new_empty(1, outputs) if onto is None else onto
    rows, columns, warps = tiling or Tiling(2, min(1024, triton.next_power_of_2(inputs)), 2)
    gain, eps = norm or (None, 0.0)
    _matvec[(triton.cdiv(outputs * (2 if gated else 1), rows),)](
        x,
        linear.weight,
        linear.bias,
        gain,
        out,
        eps,
        outputs,
        inputs,
        GATED=gated,
        ONTO=onto is not None,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=warps,
        **overlapping(x.device),
    )
    return out


@triton.jit
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ONTO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if GATED:  # each gate row beside its up row
        rows = tl.minimum(rows // 2, OUTPUTS - 1) + rows % 2 * OUTPUTS
    else:
        rows = tl.minimum(rows, OUTPUTS - 1)
    columns = tl.arange(0, COLUMNS)[None, :]
    source = weight + rows[:, None].to(tl.int64) * INPUTS + columns
    # Weights don't depend on the kernel before, so the first tile is read while that one ends.
    tile = tl.load(source, columns < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs(OVERLAP)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        ahead = start + COLUMNS
        following = tl.load(
            source + ahead, ahead + columns < INPUTS, 0.0, eviction_policy="evict_first"
        )
        inside = start + columns < INPUTS
        part = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
        if gain is not None:
            squares += part * part
            part *= tl.load(gain + start + columns, inside, 0.0).to(tl.float32)
        sums += tile.to(tl.float32) * part
        tile = following
    result = tl.sum(sums, 1)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gates, ups = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = gates * tl.sigmoid(gates) * ups
    at = tl.program_id(0) * result.shape[0] + tl.arange(0, result.shape[0])
    if ONTO:
        result += tl.load(out + at, at < OUTPUTS).to(tl.float32)
    tl.store(out + at, result, at < OUTPUTS)
