"""Copying quantized weights from any format into the one layout that the kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor

from contracts.arithmetic import ceil_div
from contracts.weight_schemes import Codes
from gpu_ops.weight_layout import pack, pack_fp4_scales
from modeling.checkpoint.quantized.formats import StoredLinear, Unpacked, quantize_to_fp8
from modeling.checkpoint.reader import Checkpoint
from modeling.checkpoint.slices import Slice, Weight

# This many weights are repacked at a time, since a reload has little free memory to do it in.
WEIGHTS_AT_A_TIME = 2**23


class _Target(NamedTuple):
    codes: Tensor
    factors: Tensor
    output_scales: Tensor | None


def repack(checkpoint: Checkpoint, name: str, weight: Weight, tensors: dict[str, Tensor]) -> None:
    matrices = weight.matrices
    target = _Target(
        tensors[name], tensors[f"{name}.factors"], tensors.get(f"{name}.output_scales")
    )
    for index, slices in enumerate(matrices):
        first_row = index * len(target.codes) // len(matrices)
        order = _repack_matrix(checkpoint, weight, slices, target, first_row)
        if (orders := tensors.get(f"{name}.order")) is not None:
            orders.view(len(matrices), -1)[index] = order


def _repack_matrix(
    checkpoint: Checkpoint, weight: Weight, slices: list[Slice], target: _Target, row: int
) -> Tensor:
    """Returns the checkpoint's number for each input, in the order that they now lie in."""
    assert weight.scheme
    scheme, (inputs, columns), device = weight.scheme, weight.columns, target.codes.device
    # The checkpoint's group for each group in memory.
    count = ceil_div(weight.padded_inputs, weight.group)
    starts = columns.start + weight.group * torch.arange(count, device=device)
    groups = starts.clamp(max=inputs - 1) // (scheme.group or inputs)
    linears = [
        StoredLinear(
            checkpoint,
            part.module,
            part.whole[0],
            inputs,
            scheme,
            device,
            part if part.stack else None,
        )
        for part in slices
    ]
    order = _shared_order(checkpoint, linears, columns)
    step = max(1, WEIGHTS_AT_A_TIME // inputs)
    for part, linear in zip(slices, linears, strict=True):
        for first in range(0, part.shape[0], step):
            outputs = part.spans[0][first : first + step]
            if part.stack and scheme.storage != "mxfp4":
                unpacked = _quantize_stacked(checkpoint, part, outputs, linear)
            elif scheme.act_order:
                unpacked = linear.unpack(outputs, range(inputs))
                unpacked = unpacked._replace(codes=unpacked.codes[:, order.to(device)])
            else:
                unpacked = linear.unpack(outputs, columns)
            _store(unpacked, scheme.codes, groups, target, slice(row, row + len(outputs)))
            row += len(outputs)
    return order


def _store(unpacked: Unpacked, kind: Codes, groups: Tensor, target: _Target, rows: slice) -> None:
    factors, scales, zeros = target.factors, unpacked.scales[groups], unpacked.zeros
    target.codes[rows] = pack(unpacked.codes, kind)
    if target.output_scales is not None:
        factors[:, rows], by_output = pack_fp4_scales(scales.unflatten(0, (len(factors), -1)))
        target.output_scales[rows] = by_output * unpacked.global_scale
        return
    factors[:, rows, 0] = scales
    if kind != "fp8":
        factors[:, rows, 1] = zeros if isinstance(zeros, int) else zeros[groups]


def _shared_order(checkpoint: Checkpoint, linears: list[StoredLinear], columns: range) -> Tensor:
    first, *others = linears
    order = first.input_order()[columns.start : columns.stop]
    for other in others:
        if not torch.equal(other.input_order()[columns.start : columns.stop], order):
            problem = f"orders its inputs unlike {first.module}, which it is fused with"
            raise checkpoint.error(other.order_name, problem)
    return order


def _quantize_stacked(
    checkpoint: Checkpoint, part: Slice, outputs: range, linear: StoredLinear
) -> Unpacked:
    """Only MXFP4 stacks quantized experts, so these are floats, for `--quantization fp8`."""
    if linear.scheme.codes != "fp8":
        raise checkpoint.error(part.name, "is not quantized, but config.json says that it is")
    first = part.spans[0].index(outputs.start)
    floats = checkpoint.read_slice(part)[first : first + len(outputs)]
    return quantize_to_fp8(floats.to(linear.device), len(linear.groups))
