"""A mixture of experts: its weights as the operations take them, and its plain torch twin."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from contracts.router_config import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Routing

if TYPE_CHECKING:
    from gpu_ops.torch_ops import Linear, Norm, TorchOps


class Router(NamedTuple):
    routing: Routing
    weight: Tensor  # [all experts, hidden size]
    bias: Tensor | None = None  # float32 [all experts]; it shifts the choice but not the weights
    logit_bias: Tensor | None = None  # float32 [all experts]; it is added before the scoring
    expert_scales: Tensor | None = None  # float32 [all experts]; they multiply the final weights
    norm: Norm | None = None  # of the router's input, if that isn't the experts' input


class Experts(NamedTuple):
    """The experts that one rank holds, stacked along the rows of two ordinary matrices.

    Their biases are stacked in the same way. If they are packed in act order, `Packing.order` is
    [held experts, inputs].
    """

    gate_up: Linear  # [held * 2 * intermediate size, hidden size]: an expert's gate, then its up
    down: Linear  # [held * hidden size, intermediate size]
    held: range  # A token's choices outside it are left to other ranks.
    activation: Activation = "silu"


def route(x: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both as [tokens, top k]."""
    routing = router.routing
    logits = F.linear(x.float(), router.weight.float(), router.logit_bias)
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = scores if router.bias is None else scores + router.bias
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        best = grouped.topk(2).values.sum(2).topk(routing.top_groups).indices
        shut = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter_(1, best, False)
        merits = grouped.masked_fill(shut[:, :, None], -torch.inf).flatten(1)
    topk_ids = merits.topk(routing.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if routing.renormalize:
        topk_weights /= topk_weights.sum(1, keepdim=True) + 1e-20
    if router.expert_scales is not None:
        topk_weights *= router.expert_scales[topk_ids]
    return topk_ids, topk_weights * routing.scale


def mix_in_turn(
    ops: TorchOps, x: Tensor, norm: Norm, router: Router, experts: Experts, onto: Tensor | None
) -> Tensor:
    """Run one expert after another on its tokens. The host has to read how many each has."""
    normed = ops.normalize(x, norm)
    topk_ids, topk_weights = route(ops.normalize(x, router.norm) if router.norm else normed, router)
    by_expert = topk_ids.flatten().argsort(stable=True)
    counts = topk_ids.flatten().bincount(minlength=router.routing.experts).tolist()
    tokens = (by_expert // router.routing.top_k).split(counts)
    weights = topk_weights.view(-1, 1)[by_expert].split(counts)
    sums = torch.zeros_like(x, dtype=torch.float32)
    for index, expert in enumerate(experts.held):
        if counts[expert]:
            gate_up = _one_expert(experts.gate_up, index, len(experts.held))
            down = _one_expert(experts.down, index, len(experts.held))
            out = ops.project(_activations(ops, normed[tokens[expert]], gate_up, experts), down)
            sums.index_add_(0, tokens[expert], out * weights[expert])
    return sums.to(x.dtype) if onto is None else onto.add_(sums)


def _activations(ops: TorchOps, x: Tensor, gate_up: Linear, experts: Experts) -> Tensor:
    if experts.activation == "silu":
        return ops.project_gated(x, gate_up)
    if experts.activation == "gelu":
        return ops.gate(ops.project(x, gate_up), gelu=True)
    gate, up = ops.project(x, gate_up).chunk(2, dim=1)
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)


def _one_expert(stacked: Linear, index: int, count: int) -> Linear:
    outputs, packing = len(stacked.weight) // count, stacked.packing
    rows = slice(index * outputs, (index + 1) * outputs)
    if packing:
        order = None if packing.order is None else packing.order[index]
        scales = None if packing.output_scales is None else packing.output_scales[rows]
        factors = packing.factors[:, rows].contiguous()
        packing = packing._replace(factors=factors, order=order, output_scales=scales)
    bias = None if stacked.bias is None else stacked.bias[rows]
    return stacked._replace(weight=stacked.weight[rows], bias=bias, packing=packing)
