"""Launching the kernel of `product.cu`."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from contracts.arithmetic import ceil_div
from contracts.weight_schemes import BLOCK_INPUTS, Codes
from gpu_ops.cuda import nvrtc
from gpu_ops.cuda.hopper.tensor_maps import tensor_map
from gpu_ops.kernels.chips import chip
from gpu_ops.torch_ops import Linear

_THREADS, _ROWS, _LINE_BYTES = 288, 128, 128
_MOST_SPLITS = 8
_WHOLE_ROW = 2**30  # a group that is longer than any row
_BARRIER_BYTES = 512
_RESERVED_BYTES = 1024  # that CUDA keeps of each block's shared memory
_PROCESSOR_BYTES = 228 * 1024


class Kind(NamedTuple):
    """Of weights."""

    codes: Codes | None = None
    group: int = _WHOLE_ROW

    @property
    def bits(self) -> int:
        return {None: 16, "fp8": 8}.get(self.codes, 4)


class Form(NamedTuple):
    tokens: int  # in a tile
    width: int = 128  # the bytes of each row's weights in a stage
    resident: int = 1  # blocks that fit on a processor


# By the bits of a weight. These were the fastest on an H100. Unpacking needs every processor and
# many warps, which two blocks on each give.
FORMS = {
    4: (Form(8, 128, 2), Form(16, 128, 2), Form(32, 64, 2), Form(64, 64, 2), Form(128, 64)),
    8: (Form(8), Form(16), Form(32), Form(64), Form(128)),
    16: (Form(8), Form(16), Form(32)),
}
# By the same. With more tokens cuBLAS is as fast, but it doesn't take FP8 with scales by block.
MOST_TOKENS = {4: 1536, 8: 128, 16: 32}


class Layout(NamedTuple):
    """What a stage holds. `product.cu` works out the same."""

    kind: Kind
    form: Form

    @property
    def stage_inputs(self) -> int:
        return 8 * self.form.width // self.kind.bits

    @property
    def slabs(self) -> int:
        return self.stage_inputs // 64 if self.kind.bits == 4 else 1

    @property
    def factor_lines(self) -> int:
        codes, group = self.kind
        return (
            ceil_div(self.stage_inputs, BLOCK_INPUTS if codes == "fp4" else group) if codes else 0
        )

    @property
    def factor_words(self) -> int:
        return 32 // self.kind.group if self.kind.codes == "fp4" else 1

    @property
    def stage_bytes(self) -> int:
        row = self.form.width + 4 * self.factor_lines * self.factor_words
        return 1024 * ceil_div(self.slabs * self.form.tokens * _LINE_BYTES + _ROWS * row, 1024)

    @property
    def stages(self) -> int:
        room = _PROCESSOR_BYTES // self.form.resident - _RESERVED_BYTES - _BARRIER_BYTES
        return room // self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + _BARRIER_BYTES


def layout_for(x: Tensor, linear: Linear) -> Layout | None:
    """None if the kernel doesn't suit. `x` is in the model's dtype."""
    (tokens, inputs), kind = x.shape, _kind_of(linear)
    if kind is None or x.itemsize != 2 or chip(x.device).capability != 90:
        return None
    if x.numel() == 0 or len(linear.weight) % 8 or inputs % (128 if kind.codes == "fp8" else 64):
        return None
    if tokens > MOST_TOKENS[kind.bits] and kind != Kind("fp8", BLOCK_INPUTS):
        return None
    forms = FORMS[kind.bits]
    return Layout(kind, next((form for form in forms if tokens <= form.tokens), forms[-1]))


def _kind_of(linear: Linear) -> Kind | None:
    packing = linear.packing
    if packing is None:
        return Kind() if len(linear.weight) else None
    codes, group = packing.codes, packing.group
    if codes != "fp4" and group >= packing.inputs:
        group = _WHOLE_ROW
    groups = {"int4": (32, 64, 128, _WHOLE_ROW), "fp4": (16, 32), "fp8": (128, _WHOLE_ROW)}
    return Kind(codes, group) if group in groups.get(codes, ()) else None


def multiply(
    x: Tensor,
    linear: Linear,
    out: Tensor,
    layout: Layout,
    gated: bool,
    onto: bool,
    x_scales: Tensor | None = None,  # with these, `x` is FP8
) -> None:
    (weight, bias, packing, *_), (tokens, inputs) = linear, x.shape
    kernel = _kernels(layout.kind, out.dtype)[layout.form]
    tiles = ceil_div(len(weight), _ROWS) * ceil_div(tokens, layout.form.tokens)
    steps = ceil_div(inputs, layout.stage_inputs)
    splits = min(_most_splits(kernel, tiles, layout.form.resident), steps)
    weights = _weight_map(weight, layout)
    factors = _factor_map(packing.factors, layout) if packing else weights  # which go unread
    output_scales = packing.output_scales if packing else None
    kernel(
        tiles * splits,
        _THREADS,
        *(_token_map(x, layout), weights, factors, x_scales, output_scales, bias, out),
        *(tokens, len(weight) // 2, steps, splits, gated, onto),
        cluster=splits,
    )


@functools.cache
def _most_splits(kernel: nvrtc.Kernel, tiles: int, resident: int) -> int:
    """All the clusters must run at once. Blocks that share processors are faster with room left."""
    for splits in range(_MOST_SPLITS, 1, -1):
        room = kernel.most_clusters(_THREADS, splits)
        if tiles <= (room if resident == 1 else room * 7 // 8):
            return splits
    return 1


def _token_map(x: Tensor, layout: Layout) -> ctypes.Array:
    """As [slabs, tokens, 128 bytes]."""
    row_bytes = x.shape[1] * x.itemsize
    sizes, strides = (_LINE_BYTES, len(x), row_bytes // _LINE_BYTES), (row_bytes, _LINE_BYTES)
    box = _LINE_BYTES, layout.form.tokens, layout.slabs
    return tensor_map(x.data_ptr(), 1, sizes, strides, box, swizzle=_LINE_BYTES)


def _weight_map(weight: Tensor, layout: Layout) -> ctypes.Array:
    """As [halves, rows, bytes]."""
    half, width = len(weight) // 2, layout.form.width
    row_bytes, stride = weight.shape[1] * weight.itemsize, weight.stride(0) * weight.itemsize
    sizes, strides = (row_bytes, half, 2), (stride, half * stride)
    return tensor_map(weight.data_ptr(), 1, sizes, strides, (width, _ROWS // 2, 2), width)


def _factor_map(factors: Tensor, layout: Layout) -> ctypes.Array:
    """As [lines, halves, words]."""
    words = factors.shape[1] // 2 * layout.factor_words
    sizes, strides = (words, 2, len(factors)), (4 * words, 8 * words)
    box = _ROWS // 2 * layout.factor_words, 2, layout.factor_lines
    return tensor_map(factors.data_ptr(), 4, sizes, strides, box)


def source(layout: Layout, dtype: torch.dtype) -> str:
    kind, form = layout
    return _instruction(layout) + nvrtc.source(
        "hopper/product.cu",
        BITS=kind.bits,
        FP4=kind.codes == "fp4",
        GROUP=kind.group,
        BFLOAT=dtype == torch.bfloat16,
        TOKENS=form.tokens,
        WIDTH=form.width,
        STAGES=layout.stages,
        RESIDENT=form.resident,
    )


def _instruction(layout: Layout) -> str:
    """Its text numbers each of a thread's sums, which C's own macros can't do."""
    tokens = layout.form.tokens
    *sums, a, b, c, d, right, add = (f"%{n}" for n in range(tokens // 2 + 6))
    types, transposed = 'k16.f32." TYPE "." TYPE "', ", 0"
    if layout.kind.codes == "fp8":
        types, transposed = "k32.f32.e4m3.e4m3", ""
    text = (
        f"{{ .reg .pred add; setp.ne.b32 add, {add}, 0; wgmma.mma_async.sync.aligned.m64n{tokens}"
        f"{types} {{{','.join(sums)}}}, {{{a},{b},{c},{d}}}, {right}, add, 1, 1{transposed}; }}"
    )
    operands = ", ".join(f'"+f"(sums[{n}])' for n in range(len(sums)))
    return f'#define PRODUCT "{text}"\n#define SUMS {operands}\n'


@functools.cache
def _kernels(kind: Kind, dtype: torch.dtype) -> dict[Form, nvrtc.Kernel]:
    """All the forms at once, so that a warm-up step of any size leaves none to be compiled."""
    layouts = [Layout(kind, form) for form in FORMS[kind.bits]]
    with ThreadPoolExecutor(len(layouts)) as threads:
        binaries = threads.map(nvrtc.hopper_binary, [source(layout, dtype) for layout in layouts])
    return {
        layout.form: nvrtc.Kernel(nvrtc.loaded(binary, "product"), layout.shared_bytes)
        for layout, binary in zip(layouts, binaries, strict=True)
    }
