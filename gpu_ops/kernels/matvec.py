"""One token's matrix product, with the norm before it and the gate or residual after it fused in.

The time is all in reading the weights, so each program streams a few whole rows of them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from contracts.router_config import Activation
from gpu_ops.kernels.chips import overlapping, prefetch
from gpu_ops.kernels.elementwise import activated
from gpu_ops.torch_ops import Linear, Norm

# Memory idles while a product's last programs end, so they fetch the start of the next matrix.
_PREFETCHERS, _PREFETCHED_BYTES = 2048, 6 * 2**20


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def _choose_tiling(outputs: int, gated: bool) -> Tiling:
    """These were the fastest on an H100."""
    if gated:
        return Tiling(2, 512, 1)
    # One rank's QKV has so few rows that larger tiles would leave the processors unevenly loaded.
    return Tiling(2, 1024, 2) if outputs < 2048 else Tiling(4, 1024, 4)


def matvec(
    x: Tensor,
    linear: Linear,
    norm: Norm | None = None,
    gated: bool = False,
    onto: Tensor | None = None,
    tiling: Tiling | None = None,
    dtype: torch.dtype | None = None,  # of the result, if it isn't that of `x`
    activation: Activation = "silu",
) -> Tensor:
    outputs, inputs = linear.weight.shape
    outputs //= 2 if gated else 1
    out = x.new_empty(1, outputs, dtype=dtype) if onto is None else onto
    rows, columns, warps = tiling or _choose_tiling(outputs, gated)
    gain, eps = norm or (None, 0.0)
    programs, successor = triton.cdiv(len(linear.weight), rows), linear.successor
    prefetchers = min(programs, _PREFETCHERS)
    ahead = 0 if successor is None else min(successor.nbytes, _PREFETCHED_BYTES)
    _matvec[(programs,)](
        x,
        linear.weight,
        successor,
        linear.bias,
        gain,
        out,
        eps,
        outputs,
        inputs,
        GATED=gated,
        ACTIVATION=activation,
        ONTO=onto is not None,
        ROWS=rows,
        COLUMNS=min(columns, triton.next_power_of_2(inputs)),
        FIRST_PREFETCHER=programs - prefetchers,
        PREFETCH=ahead // prefetchers // 128 * 128,
        num_warps=warps,
        **overlapping(x.device),
    )
    return out


@triton.jit
def _matvec(
    x: tl.tensor,
    weight: tl.tensor,
    successor: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ONTO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIRST_PREFETCHER: tl.constexpr,
    PREFETCH: tl.constexpr,  # bytes by each of them
    OVERLAP: tl.constexpr,
) -> None:
    RESULTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    RAGGED: tl.constexpr = OUTPUTS % RESULTS != 0
    order = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = order // 2 if GATED else order
    if RAGGED:
        rows = tl.minimum(rows, OUTPUTS - 1)
    if GATED:  # each gate row beside its up row
        rows += order % 2 * OUTPUTS
    columns = tl.arange(0, COLUMNS)[None, :]
    source = weight + rows[:, None].to(tl.int64) * INPUTS + columns
    # Weights don't depend on the kernel before, so the first tile is read while that one ends.
    tile = tl.load(source, columns < INPUTS, 0.0, eviction_policy="evict_first")
    if OVERLAP:
        gdc_wait()
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        # Any sooner, the next kernel's programs would take up room only to wait.
        if OVERLAP and start == INPUTS * 3 // 4 // COLUMNS * COLUMNS:
            gdc_launch_dependents()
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
    turn = tl.program_id(0) - FIRST_PREFETCHER
    if OVERLAP and PREFETCH > 0 and turn >= 0:
        prefetch(successor.to(tl.int64) + turn * PREFETCH, PREFETCH)
    result = tl.sum(sums, 1)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if bias is not None:
        result += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gates, ups = tl.split(tl.reshape(result, (ROWS // 2, 2)))
        result = activated(gates, ups, ACTIVATION)
    at = tl.program_id(0) * RESULTS + tl.arange(0, RESULTS)
    real = at < OUTPUTS if RAGGED else None
    if ONTO:
        result += tl.load(out + at, real).to(tl.float32)
    tl.store(out + at, result, real)
