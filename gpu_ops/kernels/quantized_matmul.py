"""Tensor-core products with packed weights (see `gpu_ops/weight_layout.py`), unpacked in registers.

The product is computed transposed, weights times tokens, so the weights are the operand that
tensor cores take from registers, and few tokens waste little of a tile.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from contracts.weight_schemes import BLOCK_INPUTS
from gpu_ops.kernels import fp8
from gpu_ops.kernels.chips import await_inputs, chip, overlapping
from gpu_ops.torch_ops import Linear
from gpu_ops.weight_layout import Packing

BLOCK = tl.constexpr(BLOCK_INPUTS)
PLANE = tl.constexpr(BLOCK_INPUTS // 4)
_SUM_TILE = 1024


class Tiling(NamedTuple):
    rows: int
    tokens: int
    warps: int
    stages: int
    resident: int = 2  # programs that a processor runs at once
    splits: int = 1  # of the inputs, where there would be too few programs to fill the GPU


# By the most tokens that each is for. These were the fastest on an H100.
_UNPACKING = {
    16: Tiling(128, 16, 4, 4),
    32: Tiling(128, 32, 4, 4),
    64: Tiling(128, 64, 8, 4),
    2**31: Tiling(128, 128, 4, 3),
}
_IN_FP8 = {
    16: Tiling(64, 16, 4, 5),
    32: Tiling(64, 32, 4, 5),
    64: Tiling(64, 64, 4, 4),
    1024: Tiling(128, 128, 8, 4, resident=1),
    2**31: Tiling(128, 256, 8, 3, resident=1),
}
WARM_UP_ROWS = (2, *(most + 1 for most in list(_IN_FP8)[:-1]))


def choose_tiling(x: Tensor, outputs: int, grouped: bool) -> Tiling:
    (tokens, inputs), gpu, in_fp8 = x.shape, chip(x.device), x.element_size() == 1
    table = _IN_FP8 if in_fp8 else _UNPACKING
    tiling = next(tiling for most, tiling in table.items() if tokens <= most)
    if gpu.shared_bytes < 224 * 1024:
        tiling = tiling._replace(tokens=min(tiling.tokens, 64), stages=3)
    if gpu.has_tensor_memory and not in_fp8 and tiling.tokens >= 64:
        # Each of a block's four products gets columns for its own sums. With 64 tokens that leaves
        # no room for a second program, and with 128 the first doesn't fit.
        tiling = _UNPACKING[64]._replace(resident=1)
    if in_fp8 and grouped:  # a group's products need registers of their own
        tiling = tiling._replace(tokens=min(tiling.tokens, 128))
    programs = triton.cdiv(outputs, tiling.rows) * triton.cdiv(tokens, tiling.tokens)
    # Past this many, adding up the splits costs more than they save.
    worthwhile = math.isqrt(inputs // 224)
    splits = min(gpu.processors * tiling.resident // programs, worthwhile)
    return tiling._replace(splits=max(1, splits))


def multiplies_in_fp8(packing: Packing, device: torch.device) -> bool:
    whole_blocks = packing.group % BLOCK_INPUTS == 0
    return packing.codes == "fp8" and whole_blocks and chip(device).multiplies_fp8


def operands(linear: Linear, x_dtype: torch.dtype) -> tuple[Tensor, Tensor | None, int]:
    """The weight, its factors and GROUP, as kernels take them. A scale and its zero are a word."""
    weight, packing = linear.weight, linear.packing
    if packing is None:
        return weight, None, 0
    if packing.codes == "fp4":
        return weight.view(torch.int16), packing.factors.view(torch.int32), packing.group
    factors, group = packing.factors, packing.group if len(packing.factors) > 1 else 0
    if packing.codes == "fp8":
        return weight.view(x_dtype) if x_dtype.itemsize == 1 else weight, factors, group
    words = factors.view(torch.int32 if factors.element_size() == 2 else torch.int64)
    return weight.view(torch.int16) if packing.codes == "int4" else weight, words, group


def multiply(
    x: Tensor,
    linear: Linear,
    out: Tensor,
    onto: bool,
    x_scales: Tensor | None = None,  # with these, `x` is FP8 and so are the products
    tiling: Tiling | None = None,
) -> None:
    (_, bias, packing, *_), (tokens, inputs), outputs = linear, x.shape, len(linear.weight)
    assert packing
    weight, factors, group = operands(linear, x.dtype)
    tiling = tiling or choose_tiling(x, outputs, group > 0)
    split = tiling.splits > 1
    partials = x.new_empty(tiling.splits * split, tokens, outputs, dtype=torch.float32)
    grid = triton.cdiv(tokens, tiling.tokens), triton.cdiv(outputs, tiling.rows), tiling.splits
    _multiply[grid](
        *(x, x_scales, weight, factors, packing.output_scales, bias, out, partials),
        *(tokens, outputs, inputs, int(onto)),
        CODES=packing.codes,
        RAGGED=inputs % BLOCK_INPUTS > 0,
        GROUP=group,
        NATIVE=not triton.knobs.runtime.interpret,
        ROWS=tiling.rows,
        TOKENS=tiling.tokens,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **overlapping(x.device),
    )
    if split:
        _sum[(tokens, triton.cdiv(outputs, _SUM_TILE))](
            partials,
            bias,
            out,
            tiling.splits,
            outputs,
            int(onto),
            _SUM_TILE,
            **overlapping(x.device),
        )


@triton.jit
def unpacked(
    codes: tl.tensor,
    factor: tl.tensor,
    dtype: tl.constexpr,
    FIELD: tl.constexpr,  # which of a halfword's four 4-bit codes
    CODES: tl.constexpr,
    NATIVE: tl.constexpr,  # not Triton's interpreter
) -> tl.tensor:
    if CODES == "fp8":
        values = fp8.decode(codes.to(tl.int8, bitcast=True), tl.float32, 3) * factor
    elif CODES == "fp4":
        values = _fp4_unpacked(codes, (factor >> 8 * FIELD) & 255, dtype, FIELD, NATIVE)
    elif dtype == tl.float32:
        scale = factor.to(tl.int32).to(dtype, bitcast=True)
        zero = (factor >> 32).to(tl.int32).to(dtype, bitcast=True)
        values = ((codes if CODES == "int8" else (codes >> 4 * FIELD) & 15) - zero) * scale
    else:
        scale = factor.to(tl.int16).to(dtype, bitcast=True)
        zero = (factor >> 16).to(tl.int16).to(dtype, bitcast=True)
        # A code in the low bits of a power of two adds itself to it, sooner than a conversion.
        if CODES == "int8":
            lifted = (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
            values = (lifted - (zero.to(tl.float32) + 2**23)) * scale
        elif NATIVE:
            bfloat: tl.constexpr = dtype == tl.bfloat16
            operands = [codes, -(zero + (128 if bfloat else 1024)).to(dtype), scale]
            text: tl.constexpr = _int4_assembly(FIELD, bfloat)
            values = tl.inline_asm_elementwise(text, "=r,r,r,r", operands, scale.dtype, True, 2)
        else:
            values = (((codes >> 4 * FIELD) & 15).to(dtype) - zero) * scale
    return values.to(dtype)


@triton.jit
def _fp4_unpacked(
    codes: tl.tensor,
    scale: tl.tensor,
    dtype: tl.constexpr,
    FIELD: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """A code's bits, put at the low end of a float's exponent, read as its value times a tiny power
    of two. The scale's byte goes to the high end, where it makes up for that."""
    if NATIVE and dtype != tl.float32:
        bfloat: tl.constexpr = dtype == tl.bfloat16
        scale = (
            (scale * 16 + 0x7000 if bfloat else scale * 128).to(tl.int16).to(dtype, bitcast=True)
        )
        text: tl.constexpr = _fp4_assembly(FIELD, bfloat)
        values = tl.inline_asm_elementwise(text, "=r,r,r", [codes, scale], scale.dtype, True, 2)
    else:
        code = (codes.to(tl.int32) >> 4 * FIELD) & 15
        tiny = ((code & 7) << 9 | (code & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
        values = tiny.to(tl.float32) * ((scale + 112 * 8) << 20).to(tl.float32, bitcast=True)
    return values


@triton.constexpr_function
def _fp4_assembly(plane: int, bfloat: bool) -> str:
    """It makes two copies of each code, and keeps the sign of one and the rest of the other."""
    low = 4 * (plane % 2)
    if bfloat:
        copies = f"mul.lo.u32 pair, pair, {0x1040 >> low};"
    else:  # These copies overlap, so their sum would carry.
        copies = f"shl.b32 sign, pair, {12 - low}; shl.b32 pair, pair, {9 - low};"
        copies += "or.b32 pair, pair, sign;"
    kind, kept = ("bf16", 0x81C0) if bfloat else ("f16", 0x8E00)
    return f"""{{
        .reg .b32 pair, sign, nothing;
        mov.b32 nothing, 0x80008000;
        shr.b32 pair, $1, {8 * (plane // 2)};
        and.b32 pair, pair, {0x000F000F << low};
        {copies}
        and.b32 pair, pair, {kept * 0x10001};
        fma.rn.{kind}x2 $0, pair, $2, nothing;
    }}"""


@triton.constexpr_function
def _int4_assembly(plane: int, bfloat: bool) -> str:
    kind, base, one = ("bf16", 0x4300, 0x3F80) if bfloat else ("f16", 0x6400, 0x3C00)
    return f"""{{
        .reg .b32 pair, one, nothing;
        mov.b32 one, {one * 0x10001};
        mov.b32 nothing, 0x80008000;
        shr.b32 pair, $1, {4 * plane};
        lop3.b32 pair, pair, 0x000F000F, {base * 0x10001}, 0xEA;
        fma.rn.{kind}x2 pair, pair, one, $2;
        fma.rn.{kind}x2 $0, pair, $3, nothing;
    }}"""


@triton.jit
def tile_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    token: tl.tensor,  # the tile's rows of `x`
    weight: tl.tensor,
    factors: tl.tensor,
    output_scales: tl.tensor,
    row: tl.tensor,  # the tile's rows of `weight`
    split: int,
    splits: int,
    outputs: int,
    inputs: int,
    CODES: tl.constexpr,
    RAGGED: tl.constexpr,
    GROUP: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """The float32 [rows, tokens] product over one split of the inputs."""
    blocks = tl.cdiv(inputs, BLOCK)
    NIBBLES: tl.constexpr = CODES == "int4" or CODES == "fp4"
    width: tl.constexpr = PLANE if NIBBLES else BLOCK  # of a block, in elements
    columns = tl.arange(0, PLANE if x_scales is None else BLOCK)[None, :]
    weight += (row.to(tl.int64) * blocks * width)[:, None] + columns
    x += (token.to(tl.int64) * inputs)[:, None] + columns
    WORDS: tl.constexpr = PLANE // GROUP if CODES == "fp4" else 1  # of a row's factors, together
    factors += row * WORDS
    if not GROUP:
        factor = tl.load(factors)[:, None]
    sums = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
    for block in range(blocks * split // splits, blocks * (split + 1) // splits):
        if NIBBLES or x_scales is not None:
            codes = tl.load(weight + block * width)
        if CODES == "fp4":
            factor = _fp4_factors(factors + block * outputs * WORDS, columns, GROUP)
        for plane in tl.static_range(BLOCK // columns.shape[1]):
            at = block * BLOCK + plane * PLANE
            if CODES == "fp4":
                pass  # A word has the scales of all four planes.
            elif GROUP % PLANE.value:  # Tensor parallelism can leave groups this small.
                factor = tl.load(factors[:, None] + (at + columns) // GROUP * outputs)
            elif GROUP and (plane == 0 or GROUP % BLOCK.value):
                factor = tl.load(factors + at // GROUP * outputs)[:, None]
            part = tl.load(x + at, at + columns < inputs, 0.0) if RAGGED else tl.load(x + at)
            if x_scales is None:
                if not NIBBLES:
                    codes = tl.load(weight + at)
                values = unpacked(codes, factor, part.dtype, plane, CODES, NATIVE)
                sums = tl.dot(values, tl.trans(part), sums, input_precision="ieee")
            elif GROUP:
                sums += tl.dot(codes, tl.trans(part)) * factor
            else:
                sums = tl.dot(codes, tl.trans(part), sums)
    if x_scales is not None:
        sums *= tl.load(x_scales + token)[None, :]
        if not GROUP:
            sums *= factor
    if output_scales is not None:
        sums *= tl.load(output_scales + row)[:, None]
    return sums


@triton.jit
def _fp4_factors(first_words: tl.tensor, columns: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """The word for each row and each column of a plane."""
    if GROUP == PLANE:
        words = tl.load(first_words)[:, None]
    elif 2 * GROUP == PLANE:
        low, high = tl.load(first_words), tl.load(first_words + 1)
        words = tl.where(columns < GROUP, low[:, None], high[:, None])
    else:  # Tensor parallelism has split a group.
        words = tl.load(first_words[:, None] + columns // GROUP)
    return words


@triton.jit(do_not_specialize=["tokens", "onto"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    factors: tl.tensor,  # a word each, which is the least that Triton fetches ahead
    output_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    outputs: int,
    inputs: int,
    onto: int,
    CODES: tl.constexpr,
    RAGGED: tl.constexpr,  # the last block of inputs is partly padding
    GROUP: tl.constexpr,  # 0 is the whole row
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    real_row, real_token = row % outputs, tl.minimum(token, tokens - 1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    await_inputs(OVERLAP)
    sums = tile_product(
        *(x, x_scales, real_token, weight, factors, output_scales, real_row, split, splits),
        *(outputs, inputs, CODES, RAGGED, GROUP, NATIVE),
    )
    at = token.to(tl.int64)[None, :] * outputs + row[:, None]
    inside = (row < outputs)[:, None] & (token < tokens)[None, :]
    if splits > 1:
        tl.store(partials + split * tokens * outputs + at, sums, inside)
    else:
        _finish(sums, bias, real_row[:, None], out + at, inside, onto)


@triton.jit(do_not_specialize=["splits", "onto"])
def _sum(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    splits: int,
    outputs: int,
    onto: int,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, sums = tl.program_id(0) * outputs + row, tl.zeros((TILE,), tl.float32)
    await_inputs(OVERLAP)
    for split in tl.range(splits, loop_unroll_factor=4):
        sums += tl.load(partials + split * tl.num_programs(0) * outputs + at, row < outputs, 0.0)
    _finish(sums, bias, row % outputs, out + at, row < outputs, onto)


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    target: tl.tensor,
    inside: tl.tensor,
    onto: int,
) -> None:
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)
    result = sums.to(target.dtype.element_ty)
    if onto:
        result += tl.load(target, inside, 0.0)
    tl.store(target, result, inside)
