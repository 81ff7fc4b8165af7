"""One token's experts in four launches: the router's logits, the choice, gate and up, and down.

As in `kernels/matvec.py`, the time is all in reading the weights, so each program streams a few
whole rows. A tile is [vectors, experts, rows, 8], where a vector is what a thread loads at once.
In that order, Triton gives weights, scales and inputs one layout, and moves none between threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from gpu_ops.experts import Experts, Router
from gpu_ops.kernels import elementwise, fp8, matvec, quantized_matmul
from gpu_ops.kernels.chips import chip, overlapping
from gpu_ops.kernels.experts.routing import choose, padded
from gpu_ops.torch_ops import Linear, Norm

_VECTOR = tl.constexpr(8)


class Tiling(NamedTuple):
    rows: int
    vectors: int  # of a row at a time, over all the experts that a program reads
    warps: int
    unroll: int = 1


# These were the fastest on an H100. Each pair is for gate and up, and then for down.
_LOGITS = matvec.Tiling(2, 2048, 8)
_PLAIN = Tiling(4, 32, 1, unroll=2), Tiling(4, 256, 8)
_PACKED = Tiling(8, 32, 1, unroll=2), Tiling(4, 256, 8, unroll=3)


def suits(experts: Experts) -> bool:
    """Whether the inputs are in their own order, and each vector has one scale, not FP4's."""
    packings = experts.gate_up.packing, experts.down.packing
    if any(packing and packing.codes == "fp4" for packing in packings):
        return False
    return all(p is None or (p.order is None and p.group % _VECTOR.value == 0) for p in packings)


def mix(x: Tensor, norm: Norm, router: Router, experts: Experts, onto: Tensor | None) -> Tensor:
    hidden_size, top_k, held = x.shape[1], router.routing.top_k, len(experts.held)
    intermediate_size = len(experts.gate_up.weight) // held // 2
    gate_up_tiling, down_tiling = _PACKED if experts.gate_up.packing else _PLAIN
    logits = matvec.matvec(
        x, Linear(router.weight), router.norm or norm, tiling=_LOGITS, dtype=torch.float32
    )
    topk_ids, topk_weights = choose(logits, router, experts.held)
    gated = x.new_empty(top_k, intermediate_size)
    _gate_up[triton.cdiv(2 * intermediate_size, gate_up_tiling.rows), top_k](
        x,
        norm.gain,
        norm.eps,
        topk_ids,
        gated,
        OUTPUTS=intermediate_size,
        INPUTS=hidden_size,
        ACTIVATION=experts.activation,
        **_weight_arguments(experts.gate_up, gate_up_tiling, x, experts_at_once=1),
    )
    out = x.new_empty(x.shape) if onto is None else onto
    _down[(triton.cdiv(hidden_size, down_tiling.rows),)](
        gated,
        topk_ids,
        topk_weights,
        out,
        OUTPUTS=hidden_size,
        INPUTS=intermediate_size,
        TOP_K=top_k,
        ONTO=onto is not None,
        **_weight_arguments(experts.down, down_tiling, x, experts_at_once=top_k),
    )
    return out


def _weight_arguments(
    stacked: Linear, tiling: Tiling, x: Tensor, experts_at_once: int
) -> dict[str, object]:
    weight, factors, group = quantized_matmul.operands(stacked, x.dtype)
    if stacked.packing and stacked.packing.codes == "fp8":
        # Where the chip has no FP8 instructions, the kernel decodes the bytes itself.
        weight = weight.view(torch.float8_e4m3fn if chip(x.device).multiplies_fp8 else torch.int8)
    in_a_row = triton.next_power_of_2(triton.cdiv(weight.shape[1], _VECTOR.value))
    for_each_expert = triton.cdiv(tiling.vectors, triton.next_power_of_2(experts_at_once))
    return {
        "weight": weight,
        "factors": factors,
        "bias": stacked.bias,
        "STACKED_ROWS": len(weight),
        "WIDTH": weight.shape[1],
        "CODES": stacked.packing.codes if stacked.packing else None,
        "GROUP": group,
        "NATIVE": not triton.knobs.runtime.interpret,
        "ROWS": tiling.rows,
        "VECTORS": min(for_each_expert, in_a_row),
        "UNROLL": tiling.unroll,
        "num_warps": tiling.warps,
        **overlapping(x.device),
    }


@triton.jit
def _row_products(
    x: tl.tensor,  # pointers to each expert's input, as [1, experts, 1, 1]
    gain: tl.tensor,
    eps: float,
    weight: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,  # of the stacked matrix, as [1, experts, rows, 1]
    is_held: tl.tensor,
    STACKED_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,  # elements in a row of `weight`
    INPUTS: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE: tl.constexpr,
    VECTORS: tl.constexpr,
    UNROLL: tl.constexpr,
    WAIT: tl.constexpr,  # for the kernel before, once the first weights have been asked for
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    """The products as [experts, rows]. They are zero for an expert that isn't held."""
    STEP: tl.constexpr = VECTORS * _VECTOR
    PLANES: tl.constexpr = 4 if CODES == "int4" else 1
    vector = tl.arange(0, VECTORS)[:, None, None, None]
    within = tl.arange(0, _VECTOR)[None, None, None, :]
    columns = vector * _VECTOR + within
    source = weight + rows.to(tl.int64) * WIDTH + columns
    tile = tl.load(source, is_held & (columns < WIDTH), 0.0, eviction_policy="evict_first")
    if bias is not None:
        biases = tl.load(bias + rows, is_held, 0.0).to(tl.float32)
    if WAIT:
        gdc_wait()
    sums = tl.zeros((VECTORS, rows.shape[1], rows.shape[2], 1), tl.float32)
    squares = tl.zeros((VECTORS, 1, 1), tl.float32)
    for start in tl.range(0, WIDTH, STEP, loop_unroll_factor=UNROLL):
        # Any sooner, the next kernel's programs would take up room only to wait.
        if OVERLAP and start == WIDTH * 3 // 4 // STEP * STEP:
            gdc_launch_dependents()
        has_more = is_held & (columns + start + STEP < WIDTH)
        following = tl.load(source + start + STEP, has_more, 0.0, eviction_policy="evict_first")
        for plane in tl.static_range(PLANES):
            x_vector = vector + start // _VECTOR.value
            if CODES == "int4":  # A block is 4 vectors of codes, for 16 vectors of inputs.
                x_vector = x_vector // 4 * 16 + plane * 4 + x_vector % 4
            first = x_vector * _VECTOR
            inside = is_held & (first + within < INPUTS)
            part = tl.load(x + first + within, inside, 0.0)
            if CODES is not None and (plane == 0 or GROUP % quantized_matmul.BLOCK.value):
                group = first // GROUP if GROUP else 0
                factor_at = factors + group * STACKED_ROWS + rows
                factor = tl.load(factor_at, is_held & (first < INPUTS), 0)
            if CODES == "int4" or CODES == "int8":
                values = quantized_matmul.unpacked(tile, factor, part.dtype, plane, CODES, NATIVE)
            elif tile.dtype == tl.int8:
                values = fp8.decode(tile, tl.float32, 3)
            else:
                values = tile
            part = part.to(tl.float32)
            if gain is not None:
                squares += tl.sum(part * part, 3)
                part *= tl.load(gain + first + within, inside, 0.0).to(tl.float32)
            by_vector = tl.sum(values.to(tl.float32) * part, 3, keep_dims=True)
            sums += by_vector * factor if CODES == "fp8" else by_vector
        tile = following
    products = tl.sum(tl.sum(sums, 3), 0)
    if gain is not None:
        products *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if bias is not None:
        products += tl.reshape(biases, products.shape)
    return products


@triton.jit
def _gate_up(
    x: tl.tensor,
    gain: tl.tensor,
    eps: float,
    topk_ids: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STACKED_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    VECTORS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rank, order = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = order // 2 % OUTPUTS + order % 2 * OUTPUTS  # Each gate row is beside its up row.
    if OVERLAP:
        gdc_wait()
    expert = tl.load(topk_ids + rank)
    if expert < 0:
        return
    rows = (expert * 2 * OUTPUTS + rows)[None, None, :, None]
    products = _row_products(
        *(x, gain, eps, weight, factors, bias, rows, expert >= 0),
        *(STACKED_ROWS, WIDTH, INPUTS, CODES, GROUP, NATIVE, VECTORS, UNROLL),
        WAIT=False,
        OVERLAP=OVERLAP,
    )
    gates, ups = tl.split(tl.reshape(products, (ROWS // 2, 2)))
    at = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    tl.store(out + rank * OUTPUTS + at, elementwise.activated(gates, ups, ACTIVATION), at < OUTPUTS)


@triton.jit
def _down(
    gated: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ONTO: tl.constexpr,
    STACKED_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    VECTORS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    at, rank = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, padded(TOP_K))
    # The choice may be read before waiting: `_gate_up` lets this kernel start only after its own
    # wait for it. The loads pass by the L1 cache, which may hold an earlier layer's choice.
    rank_of_tile = rank[None, :, None, None]
    expert = tl.load(topk_ids + rank_of_tile, rank_of_tile < TOP_K, -1, cache_modifier=".cg")
    shares = tl.load(topk_weights + rank, rank < TOP_K, 0.0, cache_modifier=".cg")
    rows = expert * OUTPUTS + tl.minimum(at, OUTPUTS - 1)[None, None, :, None]
    products = _row_products(
        *(gated + rank_of_tile * INPUTS, None, 0.0, weight, factors, bias, rows, expert >= 0),
        *(STACKED_ROWS, WIDTH, INPUTS, CODES, GROUP, NATIVE, VECTORS, UNROLL),
        WAIT=OVERLAP,
        OVERLAP=OVERLAP,
    )
    result = tl.sum(products * shares[:, None], 0)
    if ONTO:
        result += tl.load(out + at, at < OUTPUTS).to(tl.float32)
    tl.store(out + at, result, at < OUTPUTS)
