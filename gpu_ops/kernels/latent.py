"""What latent attention does on either side of the attention itself, in one launch each.

Both multiply each head's vectors by a matrix of that head's own. In a decode the time is all in
reading those matrices, so a program takes a narrow strip of one, and reads its first tile while the
kernel before it ends.
"""

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels import fp8
from gpu_ops.kernels.chips import await_inputs, overlapping
from gpu_ops.kernels.elementwise import normalized
from gpu_ops.kernels.kv_write import rotated
from gpu_ops.torch_ops import LatentForm

FEW_TOKENS = 32  # Steps with more have tiles that are sized for the tensor cores.


def absorb_and_store(
    queries: Tensor,
    compressed: Tensor,
    rotations: Tensor,
    slot_mapping: Tensor,
    pool: Tensor,
    latent: LatentForm,
) -> Tensor:
    tokens, heads, _ = queries.shape
    plain_size, latent_size = latent.key_weights.shape[1:]
    rotary_size = pool.shape[3] - latent_size
    out = queries.new_empty(tokens, heads, pool.shape[3])
    pool, mantissa = fp8.as_stored(pool)
    tiles = _tiles(queries, plain_size)
    # After a head's strips, one program rotates its queries. A row of programs after the heads'
    # stores the keys.
    strips = triton.cdiv(latent_size, tiles["COLUMNS"])
    _absorb_and_store[(triton.cdiv(tokens, tiles["ROWS"]), heads + 1, strips + 1)](
        queries,
        compressed,
        rotations,
        slot_mapping,
        pool,
        out,
        latent.key_weights,
        *latent.norm,
        latent.query_scale,
        latent.kv_scale,
        tokens,
        MANTISSA=mantissa,
        INTERLEAVED=latent.interleaved,
        HEADS=heads,
        PLAIN=plain_size,
        LATENT=latent_size,
        HALF=rotary_size // 2,
        LATENT_TILE=triton.next_power_of_2(latent_size),
        HALF_TILE=triton.next_power_of_2(rotary_size // 2),
        WEIGHT_STRIDE=latent.key_weights.stride(0),
        COMPRESSED_STRIDE=compressed.stride(0),
        SLOT_STRIDE=slot_mapping.stride(0),
        TOKEN_STRIDE=pool.stride(1),
        **tiles,
        **overlapping(out.device),
    )
    return out


def expand_values(attended: Tensor, latent: LatentForm) -> Tensor:
    tokens, heads, latent_size = attended.shape
    value_size = latent.value_weights.shape[1]
    out = attended.new_empty(tokens, heads, value_size)
    tiles = _tiles(attended, latent_size)
    strips = triton.cdiv(value_size, tiles["COLUMNS"])
    _expand_values[(triton.cdiv(tokens, tiles["ROWS"]), heads, strips)](
        attended,
        out,
        latent.value_weights,
        latent.kv_scale,
        tokens,
        HEADS=heads,
        LATENT=latent_size,
        VALUE=value_size,
        WEIGHT_STRIDE=latent.value_weights.stride(0),
        TOKEN_STRIDE=attended.stride(0),
        HEAD_STRIDE=attended.stride(1),
        **tiles,
        **overlapping(out.device),
    )
    return out


def _tiles(x: Tensor, inputs: int) -> dict[str, int]:
    whole = max(16, triton.next_power_of_2(inputs))
    if len(x) <= FEW_TOKENS:
        return {"ROWS": 16, "COLUMNS": 32, "DEPTH": min(whole, 1024 // x.element_size())}
    return {"ROWS": 64, "COLUMNS": 128, "DEPTH": min(whole, 128 // x.element_size())}


@triton.jit(do_not_specialize=["tokens"])
def _absorb_and_store(
    queries: tl.tensor,
    compressed: tl.tensor,
    rotations: tl.tensor,
    slot_mapping: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    gain: tl.tensor,
    eps: float,
    query_scale: float,
    kv_scale: tl.tensor,
    tokens: int,
    MANTISSA: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    LATENT: tl.constexpr,
    HALF: tl.constexpr,  # of the rotary size
    LATENT_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    COMPRESSED_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, head, strip = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1), tl.program_id(2)
    STRIPS: tl.constexpr = (LATENT + COLUMNS - 1) // COLUMNS
    rows, pairs = first + tl.arange(0, ROWS)[:, None], tl.arange(0, HALF_TILE)[None, :]
    pool_scale = 1.0 if kv_scale is None else tl.load(kv_scale)
    source = queries + (rows * HEADS + head) * (PLAIN + 2 * HALF)
    target = out + (rows * HEADS + head) * (LATENT + 2 * HALF)
    if strip == STRIPS:
        await_inputs(OVERLAP)
        inside = (rows < tokens) & (pairs < HALF)
        turn = rotations + (rows * HALF + pairs) * 2
        cos, sin = tl.load(turn, inside, 0.0), tl.load(turn + 1, inside, 0.0)
        keys = compressed + rows * COMPRESSED_STRIDE + LATENT
        heads = keys if head == HEADS else source + PLAIN
        low, high = rotated(heads, inside, cos, sin, None, pairs, eps, HALF, INTERLEAVED, HALF)
        if head == HEADS:
            slots = tl.load(slot_mapping + rows * SLOT_STRIDE, rows < tokens, -1).to(tl.int64)
            at, stored = pool + slots * TOKEN_STRIDE + LATENT + pairs, inside & (slots >= 0)
            tl.store(at, fp8.encode(low / pool_scale, MANTISSA), stored)
            tl.store(at + HALF, fp8.encode(high / pool_scale, MANTISSA), stored)
        else:
            tl.store(target + LATENT + pairs, low * (query_scale * pool_scale), inside)
            tl.store(target + LATENT + HALF + pairs, high * (query_scale * pool_scale), inside)
    elif head == HEADS:  # These programs share out the tile's latents.
        entries = tl.arange(0, LATENT_TILE)
        gains = tl.load(gain + entries, entries < LATENT, 0.0).to(tl.float32)
        await_inputs(OVERLAP)
        for token in range(first + strip, tl.minimum(first + ROWS, tokens), STRIPS):
            slot = tl.load(slot_mapping + token * SLOT_STRIDE).to(tl.int64)
            latent = tl.load(compressed + token * COMPRESSED_STRIDE + entries, entries < LATENT, 0)
            normed = normalized(latent.to(tl.float32), gains, eps, LATENT)
            entry = fp8.encode(normed / pool_scale, MANTISSA)
            tl.store(pool + slot * TOKEN_STRIDE + entries, entry, (entries < LATENT) & (slot >= 0))
    else:
        columns = strip * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        real_rows, real_columns = rows < tokens, columns < LATENT
        matrix = weights + head * WEIGHT_STRIDE + columns
        sums = _product(source, real_rows, matrix, real_columns, LATENT, PLAIN, DEPTH, OVERLAP)
        tl.store(target + columns, sums * (query_scale * pool_scale), real_rows & real_columns)


@triton.jit(do_not_specialize=["tokens"])
def _expand_values(
    attended: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    kv_scale: tl.tensor,
    tokens: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    VALUE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real_rows, real_columns = rows < tokens, columns < VALUE
    pool_scale = 1.0 if kv_scale is None else tl.load(kv_scale)
    source = attended + rows * TOKEN_STRIDE + head * HEAD_STRIDE
    matrix = weights + head * WEIGHT_STRIDE + columns * LATENT
    sums = _product(source, real_rows, matrix, real_columns, 1, LATENT, DEPTH, OVERLAP)
    target = out + (rows * HEADS + head) * VALUE + columns
    tl.store(target, sums * pool_scale, real_rows & real_columns)


@triton.jit
def _product(
    rows: tl.tensor,  # [rows, 1]: where each vector starts
    real_rows: tl.tensor,
    columns: tl.tensor,  # [1, columns]: where each output's weights start
    real_columns: tl.tensor,
    INPUT_STRIDE: tl.constexpr,  # of the weights
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tl.tensor:
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    tile = tl.load(columns + down * INPUT_STRIDE, real_columns & (down < INPUTS), 0.0)
    await_inputs(OVERLAP)
    x = tl.load(rows + across, real_rows & (across < INPUTS), 0.0)
    sums = tl.dot(x, tile, input_precision="ieee")
    for start in range(DEPTH, INPUTS, DEPTH):
        inputs = start + down
        tile = tl.load(columns + inputs * INPUT_STRIDE, real_columns & (inputs < INPUTS), 0.0)
        x = tl.load(rows + start + across, real_rows & (start + across < INPUTS), 0.0)
        sums = tl.dot(x, tile, sums, input_precision="ieee")
    return sums
