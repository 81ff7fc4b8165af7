"""The router's logits, and each token's choice of experts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.experts import Router
from gpu_ops.kernels.chips import await_inputs, overlapping

# Each expert's counter has a sector of the cache to itself, so that atomic additions don't queue.
COUNTER_STRIDE = tl.constexpr(8)
_TILE, _TILE_BYTES = 64, 128  # the logits' tokens and experts, and a row's bytes, at a time
_TAKEN = tl.constexpr(-(2**31))  # It is below the sort key of every float.


class Choices(NamedTuple):
    # int32 [tokens, top k], counted from the first held expert. Another rank's expert is -1.
    topk_ids: Tensor
    topk_weights: Tensor  # float32 [tokens, top k]


class PairLists(NamedTuple):
    """The pairs of each held expert.

    Their order differs from run to run. No result does, since each pair is a row of its own.
    """

    counts: Tensor  # int32 [held experts, COUNTER_STRIDE], of which the first column is used
    pairs: Tensor  # int32 [held experts, tokens]


def route_batch(x: Tensor, router: Router, held: range) -> tuple[Choices, PairLists]:
    """Route tokens that are already normalized."""
    (tokens, inputs), experts = x.shape, router.routing.experts
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    lists = PairLists(
        counts=x.new_empty(len(held), COUNTER_STRIDE.value, dtype=torch.int32),
        pairs=x.new_empty(len(held), tokens, dtype=torch.int32),
    )
    _logits[triton.cdiv(tokens, _TILE), triton.cdiv(experts, _TILE)](
        x,
        router.weight,
        logits,
        lists.counts,
        tokens,
        HELD=len(held),
        OUTPUTS=experts,
        INPUTS=inputs,
        TOKENS=_TILE,
        ROWS=_TILE,
        DEPTH=_TILE_BYTES // x.element_size(),
        num_stages=4,
        **overlapping(x.device),
    )
    return choose(logits, router, held, lists), lists


def choose(logits: Tensor, router: Router, held: range, lists: PairLists | None = None) -> Choices:
    """Choose from float32 logits, and add each pair to `lists`, whose counts must be zero."""
    routing, tokens = router.routing, len(logits)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    choices = Choices(
        topk_ids=logits.new_empty(tokens, routing.top_k, dtype=torch.int32),
        topk_weights=logits.new_empty(tokens, routing.top_k),
    )
    counts, pairs = lists or (None, None)
    _choose[(tokens,)](
        logits,
        router.bias,
        router.logit_bias,
        router.expert_scales,
        choices.topk_ids,
        choices.topk_weights,
        counts,
        pairs,
        float(routing.scale),
        held.start,
        HELD=len(held),
        GROUPS=groups,
        GROUP_SIZE=routing.experts // groups,
        TOP_GROUPS=routing.top_groups,
        TOP_K=routing.top_k,
        SCORING=routing.scoring,
        RENORMALIZE=routing.renormalize,
        num_warps=1,
        **overlapping(logits.device),
    )
    return choices


@triton.constexpr_function
def padded(size: int) -> int:
    """Triton's tensors have sizes that are powers of two."""
    return 1 << (size - 1).bit_length()


@triton.jit(do_not_specialize=["tokens"])
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    counts: tl.tensor,  # They are zeroed here, which saves a launch.
    tokens: int,
    HELD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, DEPTH)[None, :]
    x += tl.minimum(token, tokens - 1).to(tl.int64)[:, None] * INPUTS + columns
    weight += tl.minimum(row, OUTPUTS - 1)[:, None] * INPUTS + columns
    sums = tl.zeros((TOKENS, ROWS), tl.float32)
    await_inputs(OVERLAP)
    for start in range(0, INPUTS, DEPTH):
        part = tl.load(x + start, start + columns < INPUTS, 0.0)
        tile = tl.load(weight + start, start + columns < INPUTS, 0.0)
        sums = tl.dot(part, tl.trans(tile), sums, input_precision="ieee")
    inside = (token < tokens)[:, None] & (row < OUTPUTS)[None, :]
    tl.store(logits + token[:, None] * OUTPUTS + row[None, :], sums, inside)
    if tl.program_id(0) + tl.program_id(1) == 0:
        expert = tl.arange(0, padded(HELD))
        tl.store(counts + expert * COUNTER_STRIDE, 0, expert < HELD)


@triton.jit
def _ranks(values: tl.tensor, real: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The rank of each of the COUNT largest real values, and COUNT for the others.

    Floats are compared by their bits, so a row of NaNs also gets COUNT different winners.
    """
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.where(real, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
    index = tl.arange(0, values.shape[0])
    ranks = tl.full(values.shape, COUNT, tl.int32)
    for rank in tl.static_range(COUNT):
        winner = tl.min(tl.where(keys == tl.max(keys), index, values.shape[0]))
        ranks = tl.where(index == winner, rank, ranks)
        keys = tl.where(index == winner, _TAKEN, keys)
    return ranks


@triton.jit
def _close_groups(
    merits: tl.tensor, GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    """Give -inf to the experts outside the best groups."""
    expert, group = tl.arange(0, merits.shape[0]), tl.arange(0, padded(GROUPS))
    belongs = expert[None, :] // GROUP_SIZE == group[:, None]
    by_group = tl.where(belongs, merits[None, :], -float("inf"))
    best, best_expert = tl.max(by_group, 1, return_indices=True)
    second = tl.max(tl.where(expert[None, :] == best_expert[:, None], -float("inf"), by_group), 1)
    is_open = _ranks(best + second, group < GROUPS, TOP_GROUPS) < TOP_GROUPS
    return tl.max(tl.where(is_open[:, None], by_group, -float("inf")), 0)


@triton.jit(do_not_specialize=["first_held"])
def _choose(
    logits: tl.tensor,
    bias: tl.tensor,
    logit_bias: tl.tensor,
    expert_scales: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    scale: float,
    first_held: int,
    HELD: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    token, expert = tl.program_id(0), tl.arange(0, padded(EXPERTS))
    real = expert < EXPERTS
    shifts = 0.0 if bias is None else tl.load(bias + expert, real, 0.0)
    if logit_bias is not None:
        offsets = tl.load(logit_bias + expert, real, 0.0)
    if expert_scales is not None:
        scale *= tl.load(expert_scales + expert, real, 0.0)
    await_inputs(OVERLAP)
    row = tl.load(logits + token * EXPERTS + expert, real, -float("inf"))
    if logit_bias is not None:
        row += offsets
    if SCORING == "softmax":
        scores = tl.exp(row - tl.max(row))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(row)
    merits = scores + shifts
    if GROUPS > 1:
        merits = _close_groups(merits, GROUPS, GROUP_SIZE, TOP_GROUPS)
    ranks = _ranks(merits, real, TOP_K)
    chosen, pair = ranks < TOP_K, token * TOP_K + ranks
    if RENORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    local = expert - first_held
    is_held = (local >= 0) & (local < HELD)
    tl.store(topk_ids + pair, tl.where(is_held, local, -1), chosen)
    tl.store(topk_weights + pair, scores * scale, chosen)
    if counts is not None:
        # A token chooses an expert once at most, so a list has room for all of its pairs.
        position = tl.atomic_add(counts + local * COUNTER_STRIDE, 1, chosen & is_held, "relaxed")
        tl.store(pairs + local * tl.num_programs(0) + position, pair, chosen & is_held)
