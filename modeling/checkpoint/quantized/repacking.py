"""Copying quantized weights from any format into the one layout that the kernels read."""

import torch
from torch import Tensor

from gpu_ops.weight_layout import pack
from modeling.checkpoint.quantized.formats import StoredLinear, Unpacked, quantize_to_fp8
from modeling.checkpoint.reader import Checkpoint
from modeling.checkpoint.slices import Slice, Weight

# This many weights are repacked at a time, since a reload has little free memory to do it in.
WEIGHTS_AT_A_TIME = 2**23


def repack(checkpoint: Checkpoint, name: str, weight: Weight, tensors: dict[str, Tensor]) -> None:
    matrices = weight.matrices
    codes = tensors[name].chunk(len(matrices))
    factors = tensors[f"{name}.factors"].chunk(len(matrices), dim=1)
    for index, slices in enumerate(matrices):
        order = _repack_matrix(checkpoint, weight, slices, codes[index], factors[index])
        if (orders := tensors.get(f"{name}.order")) is not None:
            orders.view(len(matrices), -1)[index] = order


def _repack_matrix(
    checkpoint: Checkpoint, weight: Weight, slices: list[Slice], codes: Tensor, factors: Tensor
) -> Tensor:
    """Returns the checkpoint's number for each input, in the order that they now lie in."""
    assert weight.scheme
    scheme, (inputs, columns), device = weight.scheme, weight.columns, codes.device
    # The checkpoint's group for each group in memory.
    starts = columns.start + weight.group * torch.arange(len(factors), device=device)
    groups = starts.clamp(max=inputs - 1) // (scheme.group or inputs)
    linears = [
        StoredLinear(checkpoint, part.module, part.whole[0], inputs, scheme, device)
        for part in slices
    ]
    order = _shared_order(checkpoint, linears, columns)
    step, row = max(1, WEIGHTS_AT_A_TIME // inputs), 0
    for part, linear in zip(slices, linears, strict=True):
        for first in range(0, part.shape[0], step):
            outputs = part.spans[0][first : first + step]
            if part.stack:
                unpacked = _quantize_stacked(checkpoint, part, outputs, linear)
            elif scheme.act_order:
                unpacked = linear.unpack(outputs, range(inputs))
                unpacked = unpacked._replace(codes=unpacked.codes[:, order.to(device)])
            else:
                unpacked = linear.unpack(outputs, columns)
            rows = slice(row, row + len(outputs))
            codes[rows] = pack(unpacked.codes, scheme.codes)
            factors[:, rows, 0] = unpacked.scales[groups]
            if scheme.codes != "fp8":
                zeros = unpacked.zeros
                factors[:, rows, 1] = zeros if isinstance(zeros, int) else zeros[groups]
            row = rows.stop
    return order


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
    """No quantized format stacks its experts, so these are floats, for `--quantization fp8`."""
    if linear.scheme.codes != "fp8":
        raise checkpoint.error(part.name, "is not quantized, but config.json says that it is")
    first = part.spans[0].index(outputs.start)
    floats = checkpoint.read_slice(part)[first : first + len(outputs)]
    return quantize_to_fp8(floats.to(linear.device), len(linear.groups))
