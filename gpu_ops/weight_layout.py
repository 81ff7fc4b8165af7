"""The one layout that all quantized weights have in memory, in plain torch.

A weight is (code - zero) * scale. Each output's codes lie in blocks of 128 inputs. 8-bit codes are
in order. A block of 4-bit codes is 32 halfwords, and field p of halfword j holds input 32 p + j,
so one mask of a register gives two neighbouring inputs, as tensor cores want them. The 32 inputs
in one field are a *plane*.

An FP4 weight is its code's value * its group's scale * its output's scale. A group's scale is a
byte of five exponent bits e and three mantissa bits m, which means 2^(e - 29) * (1 + m / 8). That
holds MXFP4's scales and NVFP4's exactly, and a kernel makes either 16-bit type of it in one step.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from contracts.weight_schemes import BLOCK_INPUTS, Codes

FP8_LARGEST = 448.0
FP4_UNIT_SCALE = 29 << 3  # the byte that means 1
_FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # The other eight codes are their negatives.
_PLANES = 4


class Packing(NamedTuple):
    codes: Codes
    inputs: int  # without the padding
    group: int
    # [groups, outputs, (scale, zero)] in the model's dtype. FP8 has a float32 scale alone.
    # FP4 has bytes, as [blocks, outputs, groups in a plane * planes], so a word has a byte a plane.
    factors: Tensor
    order: Tensor | None = None  # the input that each column multiplies, if they are sorted
    output_scales: Tensor | None = None  # float32 [outputs], for FP4


def pack(codes: Tensor, kind: Codes) -> Tensor:
    """uint8 [outputs, inputs], a code in each, to the layout."""
    codes = F.pad(codes, (0, -codes.shape[1] % BLOCK_INPUTS))
    if kind not in ("int4", "fp4"):
        return codes
    low, high = codes.unflatten(1, (-1, 2, 2, 32)).unbind(3)  # [outputs, block, byte, halfword]
    return (low | high << 4).transpose(2, 3).flatten(1)


def pack_fp4_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """float32 [blocks, groups in a block, outputs] to the factors and the outputs' scales."""
    output_scales = (scales.amax((0, 1)).clamp(min=2**-100).view(torch.int32) & 0x7F800000) - 2**23
    output_scales = output_scales.view(torch.float32)  # half the largest power of two in the row
    # A scale that is under 2^-29 of the row's largest, or zero, is taken for that much.
    relative = (scales / output_scales).clamp_(min=2**-28)
    bytes_ = ((relative.view(torch.int32) >> 20) - ((127 << 3) - FP4_UNIT_SCALE)).to(torch.uint8)
    return bytes_.unflatten(1, (_PLANES, -1)).permute(0, 3, 2, 1).flatten(2), output_scales


def fp4_values(codes: Tensor) -> Tensor:
    table = torch.tensor([*_FP4_VALUES, *(-value for value in _FP4_VALUES)], device=codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _fp4_scales(packing: Packing) -> Tensor:
    """float32 [outputs, groups, 1], with each output's own scale multiplied in."""
    assert packing.output_scales is not None
    bytes_ = packing.factors.unflatten(2, (-1, _PLANES)).permute(1, 0, 3, 2).flatten(1)
    relative = ((bytes_.int() + ((127 << 3) - FP4_UNIT_SCALE)) << 20).view(torch.float32)
    return (relative * packing.output_scales[:, None])[:, :, None]


def dequantize(weight: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    if packing.codes in ("int4", "fp4"):
        pairs = weight.unflatten(1, (-1, 32, 2)).transpose(2, 3)
        weight = torch.stack([pairs & 15, pairs >> 4], 3).flatten(1)
    if packing.codes == "fp4":
        values = fp4_values(weight).unflatten(1, (-1, packing.group)).mul_(_fp4_scales(packing))
        return values.flatten(1)[:, : packing.inputs].to(dtype)
    values = (weight.view(torch.float8_e4m3fn) if packing.codes == "fp8" else weight).float()
    values = F.pad(values, (0, -values.shape[1] % packing.group)).unflatten(1, (-1, packing.group))
    factors = packing.factors.transpose(0, 1)
    if packing.codes != "fp8":
        values -= factors[:, :, 1:]
    values *= factors[:, :, :1]
    return values.flatten(1)[:, : packing.inputs].to(dtype)


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as FP8, and its scale as [rows, 1]."""
    scales = x.abs().amax(1, keepdim=True).float().clamp_(min=1e-10) / FP8_LARGEST
    return (x / scales).to(torch.float8_e4m3fn), scales
