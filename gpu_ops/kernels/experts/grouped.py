"""The experts of a batch or a prompt, as two grouped products and a weighted sum.

A program multiplies a tile of one expert's rows by a tile of its pairs. The host can't know how
many pairs each expert has, so it launches enough programs for the worst case, and each finds its
work from the counts.
"""

import triton
import triton.language as tl
from torch import Tensor

from contracts.router_config import Activation
from gpu_ops.experts import Experts, Router
from gpu_ops.kernels import elementwise, quantized_matmul
from gpu_ops.kernels.chips import await_inputs, overlapping
from gpu_ops.kernels.experts.routing import COUNTER_STRIDE, PairLists, padded, route_batch
from gpu_ops.kernels.experts.tilings import Tiling, choose_tiling
from gpu_ops.torch_ops import Linear, Norm

_ROW_TILE = 1024  # columns for each program of the kernels that only move rows


def mix(x: Tensor, norm: Norm, router: Router, experts: Experts, onto: Tensor | None) -> Tensor:
    (tokens, hidden_size), top_k = x.shape, router.routing.top_k
    normed = elementwise.normalize(x, norm)
    for_router = elementwise.normalize(x, router.norm) if router.norm else normed
    choices, lists = route_batch(for_router, router, experts.held)
    tiling = choose_tiling(x, router.routing, experts.gate_up)
    gated = multiply(normed, experts.gate_up, choices.topk_ids, lists, tiling, experts.activation)
    tiling = choose_tiling(x, router.routing, experts.down)
    by_pair = multiply(gated, experts.down, choices.topk_ids, lists, tiling, None)
    out = x.new_empty(x.shape) if onto is None else onto
    _sum_pairs[tokens, triton.cdiv(hidden_size, _ROW_TILE)](
        by_pair,
        choices.topk_ids,
        choices.topk_weights,
        out,
        SIZE=hidden_size,
        TOP_K=top_k,
        ONTO=onto is not None,
        TILE=_ROW_TILE,
        **overlapping(x.device),
    )
    return out


def multiply(
    x: Tensor,
    stacked: Linear,
    topk_ids: Tensor,
    lists: PairLists,
    tiling: Tiling,
    activation: Activation | None,
) -> Tensor:
    """A row for each pair, from `x`, which has one for each token or for each pair.

    The rows of pairs whose expert another rank holds are left unwritten.
    """
    (held, tokens), pairs, inputs = lists.pairs.shape, topk_ids.numel(), x.shape[1]
    outputs = len(stacked.weight) // held
    out = x.new_empty(pairs, outputs // 2 if activation else outputs)
    x_scales = None
    if stacked.packing and stacked.packing.order is not None:
        x = _in_act_order(x, stacked.packing.order, topk_ids)
    if stacked.packing and quantized_matmul.multiplies_in_fp8(stacked.packing, x.device):
        x, x_scales = elementwise.to_fp8(x, None)
    weight, factors, group = quantized_matmul.operands(stacked, x.dtype)
    # Only an expert's last tile can be partly empty.
    most_tiles = min(pairs, pairs // tiling.tokens + held)
    _grouped_product[(most_tiles * triton.cdiv(outputs, tiling.rows),)](
        x,
        x_scales,
        weight,
        factors,
        stacked.packing.output_scales if stacked.packing else None,
        stacked.bias,
        lists.counts,
        lists.pairs,
        out,
        tokens,
        HELD=held,
        OUTPUTS=outputs,
        INPUTS=inputs,
        PAIRS_PER_ROW=pairs // len(x),
        ACTIVATION=activation,
        CODES=stacked.packing.codes if stacked.packing else None,
        GROUP=group,
        NATIVE=not triton.knobs.runtime.interpret,
        ROWS=tiling.rows,
        TOKENS=tiling.tokens,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **overlapping(x.device),
    )
    return out


def _in_act_order(x: Tensor, order: Tensor, topk_ids: Tensor) -> Tensor:
    """A row for each pair, with its columns in the order in which that expert's are packed."""
    pairs, size = topk_ids.numel(), x.shape[1]
    out = x.new_empty(pairs, size)
    _reorder[pairs, triton.cdiv(size, _ROW_TILE)](
        x, order, topk_ids, out, size, pairs // len(x), _ROW_TILE, **overlapping(x.device)
    )
    return out


@triton.jit
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    topk_ids: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    await_inputs(OVERLAP)
    expert = tl.load(topk_ids + pair)
    if expert >= 0:
        sources = tl.load(order + expert * SIZE + columns, columns < SIZE, 0)
        values = tl.load(x + pair // PAIRS_PER_ROW * SIZE + sources)
        tl.store(out + pair * SIZE + columns, values, columns < SIZE)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_product(
    x: tl.tensor,
    x_scales: tl.tensor,  # With these, `x` is FP8 and so are the products.
    weight: tl.tensor,
    factors: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    pair_lists: tl.tensor,
    out: tl.tensor,
    tokens: int,
    HELD: tl.constexpr,
    OUTPUTS: tl.constexpr,  # of one expert, with its gate and up rows both counted
    INPUTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,  # of `x`
    ACTIVATION: tl.constexpr,  # None for the down projection
    CODES: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    experts = tl.arange(0, padded(HELD))
    all_counts = tl.load(counts + experts * COUNTER_STRIDE, experts < HELD, 0)
    programs = tl.cdiv(all_counts, TOKENS) * tl.cdiv(OUTPUTS, ROWS)
    is_earlier = tl.cumsum(programs) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= HELD:
        return
    count = tl.load(counts + expert * COUNTER_STRIDE)
    # Neighbouring programs share their weights, so all but one find them in the L2 cache.
    turn = tl.program_id(0) - tl.sum(tl.where(is_earlier, programs, 0))
    row_tile, token_tile = turn // tl.cdiv(count, TOKENS), turn % tl.cdiv(count, TOKENS)

    position = token_tile * TOKENS + tl.arange(0, TOKENS)
    pair = tl.load(pair_lists + expert * tokens + tl.minimum(position, count - 1)).to(tl.int64)
    x_row = pair // PAIRS_PER_ROW

    GATED: tl.constexpr = ACTIVATION is not None
    RESULTS: tl.constexpr = ROWS // 2 if GATED else ROWS
    SIZE: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    row = tl.arange(0, ROWS)
    if GATED:
        # Eight gate rows alternate with their eight up rows, so that one thread gets both sums.
        row = (row_tile * RESULTS + row // 16 * 8 + row % 8) % SIZE + row // 8 % 2 * SIZE
    else:
        row = (row_tile * RESULTS + row) % SIZE
    row += expert * OUTPUTS

    if CODES is None:
        columns = tl.arange(0, DEPTH)[None, :]
        weight += row.to(tl.int64)[:, None] * INPUTS + columns
        x += x_row[:, None] * INPUTS + columns
        sums = tl.zeros((TOKENS, ROWS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inside = columns < (INPUTS - start if INPUTS % DEPTH else DEPTH)
            tile = tl.load(weight + start, inside, 0.0)
            part = tl.load(x + start, inside & (position < count)[:, None], 0.0)
            sums = tl.dot(part, tl.trans(tile), sums, input_precision="ieee")
        sums = tl.trans(sums)  # Packed weights give [rows, tokens], so the rest takes that.
    else:
        sums = quantized_matmul.tile_product(
            x,
            x_scales,
            x_row,
            weight,
            factors,
            output_scales,
            row,
            split=0,
            splits=1,
            outputs=HELD * OUTPUTS,
            inputs=INPUTS,
            CODES=CODES,
            RAGGED=INPUTS % quantized_matmul.BLOCK.value > 0,
            GROUP=GROUP,
            NATIVE=NATIVE,
        )
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)[:, None]
    if GATED:
        halves = tl.permute(tl.reshape(sums, (ROWS // 16, 2, 8, TOKENS)), (0, 2, 3, 1))
        gates, ups = tl.split(halves)
        sums = tl.reshape(elementwise.activated(gates, ups, ACTIVATION), (RESULTS, TOKENS))
    result = row_tile * RESULTS + tl.arange(0, RESULTS)
    real = (result < SIZE)[:, None] & (position < count)[None, :]
    tl.store(out + pair[None, :] * SIZE + result[:, None], sums, real)


@triton.jit
def _sum_pairs(
    by_pair: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    ONTO: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < SIZE
    sums = tl.zeros((TILE,), tl.float32)
    await_inputs(OVERLAP)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        is_held = tl.load(topk_ids + pair) >= 0
        values = tl.load(by_pair + pair * SIZE + columns, inside & is_held, 0.0)
        sums += values.to(tl.float32) * tl.load(topk_weights + pair)
    if ONTO:
        sums += tl.load(out + token * SIZE + columns, inside).to(tl.float32)
    tl.store(out + token * SIZE + columns, sums, inside)
