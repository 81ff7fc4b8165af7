"""Random mixture-of-experts layers, plain or packed."""

import torch

from contracts.arithmetic import ceil_div
from contracts.router_config import Routing
from gpu_ops.experts import Experts, Router
from gpu_ops.torch_ops import Linear, Norm
from gpu_ops.weight_layout import Packing, pack, to_fp8
from tests.support.hardware import DEVICE

PLAIN = Routing(6, 2)
GROUPED = Routing(12, 3, "sigmoid", groups=4, top_groups=2, scale=2.5)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def stacked(count, outputs, inputs, dtype, codes=None, group=0, act_order=False):
    rows = count * outputs
    if codes is None:
        return Linear(random(rows, inputs, dtype=dtype) / inputs**0.5)
    padded = ceil_div(inputs, 128) * 128
    group, levels = group or padded, 16 if codes == "int4" else 256
    with DEVICE:
        if codes == "fp4":
            factors = torch.randint(200, 248, (padded // 128, rows, 128 // group)).byte()
            scales = (1 + torch.rand(rows)) / 8 / inputs**0.5
            weight = pack(torch.randint(16, (rows, inputs)).byte(), codes)
            return Linear(weight, None, Packing(codes, inputs, group, factors, None, scales))
        factors = (1 + torch.rand(ceil_div(padded, group), rows, 1)) / levels / inputs**0.5
        if codes == "fp8":
            values = to_fp8(torch.randn(rows, inputs))[0].view(torch.uint8)
        else:
            values = torch.randint(levels, (rows, inputs), dtype=torch.uint8)
            factors = torch.cat([factors, torch.randint(levels, factors.shape)], 2).to(dtype)
        order = torch.rand(count, inputs).argsort().int() if act_order else None
    return Linear(pack(values, codes), None, Packing(codes, inputs, group, factors, order))


def random_layer(routing, hidden, width, dtype=torch.float32, held=None, packing=()):
    held = held or range(routing.experts)
    bias = random(routing.experts) / 4 if routing.scoring == "sigmoid" else None
    router = Router(routing, random(routing.experts, hidden, dtype=dtype) / hidden**0.5, bias)
    gate_up = stacked(len(held), 2 * width, hidden, dtype, *packing)
    down = stacked(len(held), hidden, width, dtype, *packing)
    return Norm(1 + random(hidden, dtype=dtype) / 4, 1e-5), router, Experts(gate_up, down, held)


def as_gpt_oss(norm, router, experts):
    """With biases that are large enough for the activation's limits to count."""
    gate_up, down = (
        linear._replace(bias=spread * random(len(linear.weight), dtype=norm.gain.dtype))
        for linear, spread in ((experts.gate_up, 5), (experts.down, 1))
    )
    router = router._replace(logit_bias=random(router.routing.experts))
    return norm, router, Experts(gate_up, down, experts.held, "clamped_swiglu")


def as_gemma4(norm, router, experts):
    router_norm = Norm(random(len(norm.gain)).round(), norm.eps)
    router = router._replace(norm=router_norm, expert_scales=random(router.routing.experts))
    return norm, router, experts._replace(activation="gelu")
