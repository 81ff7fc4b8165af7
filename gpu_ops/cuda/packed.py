"""Launching the kernels of `packed.cu`."""

import functools

import torch
from torch import Tensor

from contracts.arithmetic import ceil_div
from contracts.weight_schemes import BLOCK_INPUTS, Codes
from gpu_ops.cuda import nvrtc
from gpu_ops.torch_ops import Linear, Norm
from gpu_ops.weight_layout import Packing

_ROWS, _MOST_THREADS = 8, 128
_ITEM = 32  # inputs


def suits(packing: Packing, dtype: torch.dtype) -> bool:
    """Real models' layers all do."""
    least_group = 16 if packing.codes == "fp4" else _ITEM
    aligned = (
        packing.group % least_group == packing.inputs % 8 == packing.factors.shape[1] % _ROWS == 0
    )
    return aligned and dtype.itemsize == 2


def multiply(
    x: Tensor, linear: Linear, norm: Norm | None, gated: bool, onto: Tensor | None
) -> Tensor:
    (weight, bias, packing, *_), (tokens, inputs) = linear, x.shape
    assert packing
    outputs, team = len(weight), tokens if tokens < 3 else 4
    out = x.new_empty(tokens, outputs // (1 + gated)) if onto is None else onto
    gain, eps = norm or (None, 0.0)
    kernel = _kernel("multiply", packing.codes, x.dtype, _runs_alike(packing), team)
    kernel(
        outputs // _ROWS * ceil_div(tokens, team),
        _threads(inputs),
        *(x, weight, packing.factors, packing.output_scales, bias, gain, out, float(eps)),
        *(tokens, outputs, inputs, packing.group, gated, onto is not None),
    )
    return out


def dequantize(weight: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
    outputs, inputs = len(weight), packing.inputs
    out = weight.new_empty(outputs, inputs, dtype=dtype)
    arguments = weight, packing.factors, packing.output_scales, out, outputs, inputs, packing.group
    _kernel("dequantize", packing.codes, dtype, 4, 1)(outputs, _threads(inputs), *arguments)
    return out


def source(codes: Codes, dtype: torch.dtype, runs: int, tokens: int) -> str:
    kind = {
        "BITS": 4 if codes in ("int4", "fp4") else 8,
        "FP4": codes == "fp4",
        "FP8": codes == "fp8",
    }
    return nvrtc.source(
        "packed.cu", **kind, BFLOAT=dtype == torch.bfloat16, RUNS=runs, TOKENS=tokens
    )


@functools.cache
def _kernel(name: str, codes: Codes, dtype: torch.dtype, runs: int, tokens: int) -> nvrtc.Kernel:
    return nvrtc.Kernel(nvrtc.compiled(source(codes, dtype, runs, tokens), name))


def _runs_alike(packing: Packing) -> int:
    if packing.group % BLOCK_INPUTS == 0:
        return 4
    return 1 if packing.codes in ("int4", "fp4") and packing.group % 64 else 2


def _threads(inputs: int) -> int:
    """Whole warps, that share a row's items evenly."""
    warps = ceil_div(inputs, 32 * _ITEM)
    turns = ceil_div(warps * 32, _MOST_THREADS)
    return 32 * ceil_div(warps, turns)
