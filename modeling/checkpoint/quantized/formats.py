"""Each quantized format's tensors, unpacked to one form: weight = (code - zero) * scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from contracts.arithmetic import ceil_div
from contracts.weight_schemes import Scheme, Storage
from gpu_ops.weight_layout import fp4_values, to_fp8
from modeling.checkpoint.reader import Checkpoint
from modeling.checkpoint.slices import Slice

_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # the field of a word that holds each of its outputs


class Unpacked(NamedTuple):
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # [all groups, outputs]
    zeros: Tensor | int = 0  # the same
    global_scale: float = 1.0  # NVFP4's, which multiplies all the others


@dataclass(frozen=True)
class StoredLinear:
    checkpoint: Checkpoint
    module: str
    outputs: int
    inputs: int
    scheme: Scheme
    device: torch.device
    stacked: Slice | None = None  # which matrix it is, if a tensor holds many experts'

    @property
    def groups(self) -> range:
        return range(ceil_div(self.inputs, self.scheme.group or self.inputs))

    @property
    def order_name(self) -> str:
        return f"{self.module}.{'g_idx' if 'gptq' in self.scheme.storage else 'weight_g_idx'}"

    def unpack(self, rows: range, columns: range) -> Unpacked:
        return _UNPACKERS[self.scheme.storage](self, rows, columns)

    def to_floats(self) -> Tensor:
        """The whole matrix in float32."""
        codes, scales, zeros, global_scale = self.unpack(range(self.outputs), range(self.inputs))
        groups = self.input_order().argsort().to(self.device) // (self.scheme.group or self.inputs)
        if self.scheme.codes == "fp4":
            return fp4_values(codes) * scales[groups].T * global_scale
        values = codes.view(torch.float8_e4m3fn) if self.scheme.codes == "fp8" else codes
        offsets = zeros if isinstance(zeros, int) else zeros[groups].T
        return (values.float() - offsets) * scales[groups].T

    def input_order(self) -> Tensor:
        """Its inputs, sorted so that each group's lie together."""
        name, in_turn = self.order_name, torch.arange(self.inputs)
        if not self.scheme.act_order and name not in self.checkpoint:
            return in_turn
        groups, order = self.checkpoint.read(name, (self.inputs,)).long().sort(stable=True)
        if not torch.equal(groups, in_turn // (self.scheme.group or self.inputs)):
            raise self.checkpoint.error(name, "has groups of another size than config.json gives")
        if not self.scheme.act_order and not torch.equal(order, in_turn):
            raise self.checkpoint.error(name, "is scattered, but config.json has no desc_act")
        return order

    def fields(
        self,
        name: str,
        whole: tuple[int, int],
        spans: tuple[range, range],
        axis: int,
        add: int = 0,
    ) -> Tensor:
        """Part of a matrix whose entries are packed into int32 words along `axis`."""
        bits, name = self.scheme.bits, f"{self.module}.{name}"
        per_word, span = 32 // bits, spans[axis]
        shape, words_wanted = list(whole), list(spans)
        shape[axis] = ceil_div(whole[axis], per_word)
        words_wanted[axis] = range(span.start // per_word, ceil_div(span.stop, per_word))
        words = self.checkpoint.read(name, tuple(shape), *words_wanted)
        if words.dtype != torch.int32:
            raise self.checkpoint.wrong_type(name, words.dtype, "int32")
        words = words.to(self.device) + add
        order = _AWQ_FIELDS if self.scheme.storage == "awq" else range(per_word)
        parts = [(words >> bits * n).to(torch.uint8) & (2**bits - 1) for n in order]
        joined = torch.stack(parts, axis + 1).flatten(axis, axis + 1)
        return joined.narrow(axis, span.start % per_word, len(span))

    def by_group(self, rows: range, add: int = 0) -> tuple[Tensor, Tensor]:
        """Scales and zeros, as GPTQ and AWQ store them."""
        whole, spans = (len(self.groups), self.outputs), (self.groups, rows)
        scales = self.checkpoint.read_floats(f"{self.module}.scales", whole, *spans)
        return scales.to(self.device), self.fields("qzeros", whole, spans, 1, add)

    def by_output(self, rows: range) -> Tensor:
        """Scales for the whole tensor, each output, or each block."""
        name, shared = f"{self.module}.weight_scale", self.scheme.scale_rows
        name = f"{name}_inv" if f"{name}_inv" in self.checkpoint else name
        scales = self.checkpoint.read(name, None).float()
        shape = (ceil_div(self.outputs, shared), len(self.groups))
        if len(self.groups) == 1 and scales.numel() in (1, shape[0]):
            scales = scales.reshape(-1, 1).expand(shape)
        if scales.shape == (shape[0], 1, shape[1], 1):  # ModelOpt's blocks
            scales = scales.reshape(shape)
        if scales.shape != shape:
            problem = f"has shape {tuple(scales.shape)}, but config.json implies {shape}"
            raise self.checkpoint.error(name, problem)
        return scales[torch.arange(rows.start, rows.stop) // shared].T.to(self.device)

    def typed(self, name: str, dtype: torch.dtype, shape: tuple[int, ...], *spans: range) -> Tensor:
        if self.stacked:
            expert = range(self.stacked.expert, self.stacked.expert + 1)
            tensor = self.checkpoint.read(name, (self.stacked.stack, *shape), expert, *spans)[0]
        else:
            tensor = self.checkpoint.read(name, shape, *spans)
        if tensor.dtype != dtype:
            raise self.checkpoint.wrong_type(name, tensor.dtype, str(dtype))
        return tensor.to(self.device)

    def fp4_codes(self, name: str, rows: range, columns: range) -> Tensor:
        """A byte holds two, and its low half is the even input's."""
        # Stacked experts have an axis for their groups, so they are read in whole groups.
        unit = self.scheme.group if self.stacked else 2
        units = range(columns.start // unit, ceil_div(columns.stop, unit))
        shape = (self.outputs, self.inputs // unit, *([unit // 2] if self.stacked else []))
        pairs = self.typed(name, torch.uint8, shape, rows, units)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)
        return codes.narrow(1, columns.start % unit, len(columns))

    def mxfp4_scales(self, name: str, rows: range) -> Tensor:
        """Each is only a float32's exponent."""
        exponents = self.typed(name, torch.uint8, (self.outputs, len(self.groups)), rows)
        return self._checked(name, (exponents.int() << 23).view(torch.float32)).T

    def nvfp4_scales(self, rows: range) -> Tensor:
        name, shape = f"{self.module}.weight_scale", (self.outputs, len(self.groups))
        return self._checked(name, self.typed(name, torch.float8_e4m3fn, shape, rows).float()).T

    def scalar(self, ending: str) -> float:
        name = f"{self.module}.{ending}"
        values = self.checkpoint.read(name, None).flatten().tolist()
        if len(values) != 1 or not 0 < values[0] < math.inf:
            raise self.checkpoint.error(name, "is not one positive scale")
        return values[0]

    def _checked(self, name: str, scales: Tensor) -> Tensor:
        if not ((scales >= 0) & (scales < math.inf)).all():
            raise self.checkpoint.error(name, "has a scale that is negative or not a number")
        return scales


def quantize_to_fp8(weight: Tensor, groups: int) -> Unpacked:
    """With one scale for each output, which is repeated for its groups."""
    codes, scales = to_fp8(weight)
    return Unpacked(codes.view(torch.uint8), scales.T.expand(groups, -1))


def _gptq(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    codes = stored.fields("qweight", (stored.inputs, stored.outputs), (columns, rows), 0).T
    # Version 1 stores each zero less one. Writers subtract from whole words, so borrows carry.
    ones = (2**32 - 1) // (2**stored.scheme.bits - 1)
    return Unpacked(codes, *stored.by_group(rows, ones if stored.scheme.storage == "gptq" else 0))


def _awq(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    codes = stored.fields("qweight", (stored.inputs, stored.outputs), (columns, rows), 1).T
    return Unpacked(codes, *stored.by_group(rows))


def _pack_quantized(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    codes = stored.fields("weight_packed", (stored.outputs, stored.inputs), (rows, columns), 1)
    if stored.scheme.symmetric:
        return Unpacked(codes, stored.by_output(rows), 2 ** (stored.scheme.bits - 1))
    whole, spans = (stored.outputs, len(stored.groups)), (rows, stored.groups)
    zeros = stored.fields("weight_zero_point", whole, spans, 0).T
    return Unpacked(codes, stored.by_output(rows), zeros)


def _plain(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    name, scheme = f"{stored.module}.weight", stored.scheme
    weight = stored.checkpoint.read(name, (stored.outputs, stored.inputs), rows, columns)
    weight = weight.to(stored.device)
    if scheme.codes == "int8" and weight.dtype == torch.int8:
        return Unpacked(weight.view(torch.uint8) ^ 128, stored.by_output(rows), 128)
    if scheme.codes == "fp8" and weight.dtype == torch.float8_e4m3fn:
        return Unpacked(weight.view(torch.uint8), stored.by_output(rows))
    if scheme.codes == "fp8" and weight.is_floating_point() and weight.element_size() > 1:
        return quantize_to_fp8(weight, len(stored.groups))
    raise stored.checkpoint.wrong_type(name, weight.dtype, scheme.codes)


def _stacked_mxfp4(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    assert stored.stacked
    codes = stored.fp4_codes(f"{stored.stacked.name}_blocks", rows, columns)
    return Unpacked(codes, stored.mxfp4_scales(f"{stored.stacked.name}_scales", rows))


def _compressed_mxfp4(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    codes = stored.fp4_codes(f"{stored.module}.weight_packed", rows, columns)
    return Unpacked(codes, stored.mxfp4_scales(f"{stored.module}.weight_scale", rows))


def _modelopt_nvfp4(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    codes = stored.fp4_codes(f"{stored.module}.weight", rows, columns)
    return Unpacked(codes, stored.nvfp4_scales(rows), 0, stored.scalar("weight_scale_2"))


def _compressed_nvfp4(stored: StoredLinear, rows: range, columns: range) -> Unpacked:
    codes = stored.fp4_codes(f"{stored.module}.weight_packed", rows, columns)
    return Unpacked(codes, stored.nvfp4_scales(rows), 0, 1 / stored.scalar("weight_global_scale"))


_UNPACKERS: dict[Storage, Callable[[StoredLinear, range, range], Unpacked]] = {
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
    "pack-quantized": _pack_quantized,
    "plain": _plain,
    "mxfp4": _stacked_mxfp4,
    "modelopt-nvfp4": _modelopt_nvfp4,
    "mxfp4-pack-quantized": _compressed_mxfp4,
    "nvfp4-pack-quantized": _compressed_nvfp4,
}
