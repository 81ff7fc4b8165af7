"""Random weights for `--load-format dummy`, to measure speed without a checkpoint."""

import re
import zlib

import torch
from torch import Tensor

from gpu_ops.weight_layout import FP4_UNIT_SCALE, to_fp8
from modeling.checkpoint.quantized.repacking import WEIGHTS_AT_A_TIME
from modeling.checkpoint.slices import WeightTable

_GAIN = re.compile("norm|scal")


def fill_randomly(table: WeightTable, tensors: dict[str, Tensor]) -> None:
    """The values repeat, so a reload restores them."""
    for name, weight in table.items():
        target, first = tensors[name], weight.slices[0]
        seed = zlib.crc32(f"{first.name}{first.span.start}{weight.experts or ''}".encode())
        generator = torch.Generator(target.device).manual_seed(seed)
        spread = first.whole[-1] ** -0.5
        if first.name.endswith("bias"):  # A router's would crowd the tokens into a few experts.
            target.zero_()
        elif len(first.whole) == 1 and _GAIN.search(first.name):
            target.fill_(weight.factor)
        elif name == "embedding" and "head" in table:
            # Tokens must still differ in the last layers, to spread over their experts. A tied
            # embedding stays small, or each token would predict itself.
            target.normal_(generator=generator)
        elif weight.scheme is None:
            target.normal_(std=spread, generator=generator)
        elif weight.scheme.codes == "fp8":
            for rows in target.split(max(1, WEIGHTS_AT_A_TIME // target.shape[1])):
                values = torch.randn(rows.shape, generator=generator, device=rows.device)
                rows.copy_(to_fp8(values)[0].view(torch.uint8))
            tensors[f"{name}.factors"].fill_(spread / 128)
        elif weight.scheme.codes == "fp4":
            target.random_(generator=generator)
            tensors[f"{name}.factors"].fill_(FP4_UNIT_SCALE)
            tensors[f"{name}.output_scales"].fill_(spread / 3)  # The codes' values spread by 2.9.
        else:
            levels = 2**weight.scheme.bits
            target.random_(generator=generator)
            scales, zeros = tensors[f"{name}.factors"].unbind(2)
            scales.fill_(spread * 12**0.5 / levels)
            # Half the groups err on each side of the codes' mean, so no input's sum builds up.
            zeros.random_(levels // 2 - 1, levels // 2 + 1, generator=generator)
            if weight.scheme.act_order:
                tensors[f"{name}.order"].random_(first.whole[1], generator=generator)
