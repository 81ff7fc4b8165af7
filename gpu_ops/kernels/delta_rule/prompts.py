"""Prompts' chunks on the tensor cores, a tile of tokens at a time.

The arithmetic is that of the twin's `_many_tokens`. All that doesn't depend on the state is done
for every tile at once, so the one kernel that must take a chunk's tiles in turn only multiplies.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels.chips import await_inputs, chip
from gpu_ops.kernels.delta_rule.state import (
    L2_EPS,
    gates,
    layer_arguments,
    locate,
    read_record,
    silu,
    state_arguments,
)
from gpu_ops.recurrence.delta_rule import DeltaRule
from gpu_ops.recurrence.step import RecurrentStep, tile_tokens

# A grid has room for this many chunks. With more, programs take several items in turn.
_CHUNKS = 4
_CONV_ROWS, _CONV_WARPS, _NORM_ROWS = 16, 4, 16


def _scan_tiling(device: torch.device) -> tuple[int, int, int]:
    """Columns, warps and stages. Hopper's are the fastest measured; the others' just fit."""
    return (64, 4, 3) if chip(device).capability == 90 else (64, 8, 2)


def prefill(
    qkvz: Tensor, ba: Tensor, layer: DeltaRule, step: RecurrentStep, pool: Tensor, out: Tensor
) -> None:
    rows, heads, tile = len(qkvz), layer.heads, tile_tokens(qkvz.dtype)
    (width, channels), tiles = layer.conv.shape, triton.cdiv(rows, tile) + _CHUNKS
    sizes, states = layer_arguments(layer), state_arguments(layer, step, pool)
    states["STORES"] = step.save_inputs is None
    qkv = qkvz.new_empty(rows, channels)
    _convolve[(2 * layer.key_heads + heads, tiles)](
        qkvz,
        layer.conv,
        qkv,
        step.work,
        STRIDE=qkvz.stride(0),
        WIDTH=width,
        TOKENS=tile,
        ROWS=min(tile, _CONV_ROWS),
        **states,
        **sizes,
        num_warps=_CONV_WARPS,
    )
    inverses, scores = qkvz.new_empty(2, heads, rows, tile)
    log_decays = qkvz.new_empty(heads, rows, dtype=torch.float32)
    by_tile = inverses, scores, log_decays, step.work, rows
    _invert[(heads, tiles)](
        qkv,
        ba,
        layer.a_log,
        layer.dt_bias,
        *by_tile,
        BA_STRIDE=ba.stride(0),
        TOKENS=tile,
        **sizes,
    )
    columns, warps, stages = _scan_tiling(out.device)
    columns = min(columns, layer.value_size)
    _scan[(heads * layer.value_size // columns, _CHUNKS)](
        qkv,
        out,
        *by_tile,
        TOKENS=tile,
        COLUMNS=columns,
        **states,
        **sizes,
        num_stages=stages,
        num_warps=warps,
    )
    _normalize[(heads, triton.cdiv(rows, _NORM_ROWS))](
        out, qkvz, layer.gain, step.work, layer.eps, STRIDE=qkvz.stride(0), ROWS=_NORM_ROWS, **sizes
    )


@triton.jit(do_not_specialize=["pool_blocks"])
def _convolve(
    qkvz: tl.tensor,
    conv: tl.tensor,
    qkv: tl.tensor,
    work: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    pool_blocks: int,
    first_word: int,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,  # at a time
    STORES: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_PAGES: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One head's queries, keys or values for a tile. Queries and keys come out at unit length."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    first, columns = tl.program_id(0) * SIZE, tl.arange(0, SIZE)[None, :]
    turns = tl.arange(0, WIDTH)[:, None]
    # Loaded in the shape of the inputs, the taps reach the threads that need them directly.
    taps = tl.broadcast_to(conv + (WIDTH - 1) * CHANNELS + first + columns, (ROWS, SIZE))
    ring = first_word + HEADS * SIZE * SIZE + first
    _, chunks, tiles, _ = read_record(work, 0)
    await_inputs(OVERLAP)
    for tile in range(tl.program_id(1), tiles, tl.num_programs(1)):
        chunk, offset, first_row, count = read_record(work, 1 + chunks + tile)
        slot, start, _, chunk_count = read_record(work, 1 + chunk)
        table = tables + slot * TABLE_STRIDE
        inputs = qkvz + first_row.to(tl.int64) * STRIDE + first + columns
        outputs = qkv + first_row.to(tl.int64) * CHANNELS + first + columns
        for done in range(0, count, ROWS):
            tokens = done + tl.arange(0, ROWS)[:, None]
            total = tl.zeros((ROWS, SIZE), tl.float32)
            for age in tl.static_range(WIDTH):
                in_chunk = (tokens < count) & (offset + tokens >= age)
                x = tl.load(inputs + (tokens - age) * STRIDE, in_chunk, 0.0).to(tl.float32)
                total += x * tl.load(taps - age * CHANNELS)
            if offset + done == 0:
                for age in tl.static_range(1, WIDTH):
                    position = start + tokens - age
                    rows = ring + (position + WIDTH) % WIDTH * CHANNELS
                    at = locate(pool, table, pool_blocks, rows, SIZE, BLOCK_PAGES, PAGE_WORDS)[0]
                    x = tl.load(at, (tokens < age) & (position >= 0), 0.0)
                    total += x * tl.load(taps - age * CHANNELS)
            total = silu(total)
            if tl.program_id(0) < 2 * KEY_HEADS:
                total *= tl.rsqrt(tl.sum(total * total, 1) + L2_EPS)[:, None]
            tl.store(outputs + tokens * CHANNELS, total, tokens < count)
        # Only a chunk's first tile reads the ring, so that one can safely write it too.
        if offset == 0:
            tl.debug_barrier()
            last = chunk_count - WIDTH + turns
            last_rows = ring + (start + chunk_count + turns) % WIDTH * CHANNELS
            last_at, writable = locate(
                pool, table, pool_blocks, last_rows, SIZE, BLOCK_PAGES, PAGE_WORDS
            )
            latest = tl.load(inputs + last.to(tl.int64) * STRIDE, last >= 0, 0.0)
            tl.store(last_at, latest, writable & (last >= 0) & STORES)


@triton.jit(do_not_specialize=["rows"])
def _invert(
    qkv: tl.tensor,
    ba: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    inverses: tl.tensor,  # [heads, rows, TOKENS]: from what tokens find missing, what they write
    scores: tl.tensor,  # the same: how much each token reads of what each one writes
    log_decays: tl.tensor,  # [heads, rows], from the tile's start
    work: tl.tensor,
    rows: int,
    BA_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    # The inverse's entries are at most 1, so float16 holds them, and better than bfloat16 would.
    operand: tl.constexpr = tl.float32 if qkv.dtype.element_ty == tl.float32 else tl.float16
    head, tokens = tl.program_id(0), tl.arange(0, TOKENS)
    later, earlier = tokens[:, None], tokens[None, :]
    key_channels = head // (HEADS // KEY_HEADS) * SIZE + tl.arange(0, SIZE)[None, :]
    _, chunks, tiles, _ = read_record(work, 0)
    await_inputs(OVERLAP)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=1):
        _, _, first_row, count = read_record(work, 1 + chunks + tile)
        own, inside = first_row.to(tl.int64) + tokens, tokens < count
        q_at, b_at = qkv + own[:, None] * CHANNELS + key_channels, ba + own * BA_STRIDE + head
        q = tl.load(q_at, inside[:, None], 0.0)
        k = tl.load(q_at + KEY_HEADS * SIZE, inside[:, None], 0.0)
        b, a = tl.load(b_at, inside, 0.0), tl.load(b_at + HEADS, inside, 0.0)
        beta, log_decay = gates(b, a, tl.load(a_log + head), tl.load(dt_bias + head))
        log_decay = tl.cumsum(log_decay, 0)
        tl.store(log_decays + head * rows + own, log_decay, inside)
        between = tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0))
        between = tl.where(later >= earlier, between, 0.0)
        at = (head * rows + own[:, None]) * TOKENS + earlier
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        tl.store(scores + at, qk * between, inside[:, None])
        system = tl.dot(k, tl.trans(k), input_precision="ieee") * between * beta[:, None]

        # With D the inverses of the blocks on the diagonal, and L the entries that join them in
        # pairs, blocks of twice the size have the inverses D - DLD.
        apart = later ^ earlier
        inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
        negated = (-system).to(operand)
        for level in tl.static_range(1, TOKENS.bit_length() - 1):
            joins, blocks = tl.where(apart >> level == 1, negated, 0.0), inverse.to(operand)
            product = tl.dot(blocks, joins.to(operand), input_precision="ieee").to(operand)
            inverse = tl.dot(product, blocks, inverse, input_precision="ieee")
        tl.store(inverses + at, inverse * beta[None, :], inside[:, None])


@triton.jit(do_not_specialize=["rows", "pool_blocks"])
def _scan(
    qkv: tl.tensor,
    out: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    log_decays: tl.tensor,
    work: tl.tensor,
    rows: int,
    pool: tl.tensor,
    tables: tl.tensor,
    pool_blocks: int,
    first_word: int,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,  # of a head's state, for each program
    STORES: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_PAGES: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Take part of a head's state through a chunk.

    Everything is transposed, so that each product's result is the left side of the next, and stays
    in the registers. The right sides are all loaded ahead.
    """
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    dtype: tl.constexpr = qkv.dtype.element_ty
    head, first_column = tl.program_id(0) * COLUMNS // SIZE, tl.program_id(0) * COLUMNS % SIZE
    tokens, keys = tl.arange(0, TOKENS), tl.arange(0, SIZE)
    columns = tl.arange(0, COLUMNS)[None, :]
    state_rows = first_word + (head * SIZE + keys[:, None]) * SIZE + first_column
    q_offsets = tokens[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * SIZE + keys[None, :]
    v_offsets = tokens[:, None] * CHANNELS + (2 * KEY_HEADS + head) * SIZE + first_column + columns
    out_offsets = tokens[:, None] * (HEADS * SIZE) + tl.program_id(0) * COLUMNS + columns
    square = tokens[:, None] * TOKENS + tokens[None, :]
    decodes, chunks, _, _ = read_record(work, 0)
    await_inputs(OVERLAP)
    for chunk in range(decodes + tl.program_id(1), chunks, tl.num_programs(1)):
        slot, start, first_row, count = read_record(work, 1 + chunk)
        table = tables + slot * TABLE_STRIDE
        at = locate(pool, table, pool_blocks, state_rows, COLUMNS, BLOCK_PAGES, PAGE_WORDS)[0]
        state = tl.trans(tl.load(at, start > 0, 0.0))
        for offset in range(0, count, TOKENS):
            row, left = (first_row + offset).to(tl.int64), count - offset
            inputs, own, inside = qkv + row * CHANNELS, head * rows + row, (tokens < left)[:, None]
            q = tl.load(inputs + q_offsets, inside, 0.0)
            k = tl.load(inputs + KEY_HEADS * SIZE + q_offsets, inside, 0.0)
            v = tl.load(inputs + v_offsets, inside, 0.0)
            inverse = tl.load(inverses + own * TOKENS + square, inside, 0.0)
            score = tl.load(scores + own * TOKENS + square, inside, 0.0)
            log_decay = tl.load(log_decays + own + tokens, tokens < left, 0.0)[None, :]
            at_end = tl.load(log_decays + own + tl.minimum(left, TOKENS) - 1)

            rounded, from_start = state.to(dtype), tl.exp(log_decay)
            held = tl.dot(rounded, tl.trans(k), input_precision="ieee")
            # The values get a product of their own, since that reads them from shared memory.
            written = tl.dot(tl.trans(v), tl.trans(inverse), input_precision="ieee")
            held = (held * -from_start).to(dtype)
            written = tl.dot(held, tl.trans(inverse), written, input_precision="ieee")
            read = tl.dot(rounded, tl.trans(q), input_precision="ieee")
            read = tl.dot(
                written.to(dtype), tl.trans(score), read * from_start, input_precision="ieee"
            )
            lasting = (written * tl.exp(at_end - log_decay)).to(dtype)
            state = tl.dot(lasting, k, state * tl.exp(at_end), input_precision="ieee")
            tl.store(out + row * (HEADS * SIZE) + out_offsets, tl.trans(read.to(dtype)), inside)
        # The addresses are worked out again, since keeping them would take many registers.
        tl.debug_barrier()
        at, writable = locate(
            pool, table, pool_blocks, state_rows, COLUMNS, BLOCK_PAGES, PAGE_WORDS
        )
        tl.store(at, tl.trans(state), writable & STORES)


@triton.jit
def _normalize(
    out: tl.tensor,
    qkvz: tl.tensor,
    gain: tl.tensor,
    work: tl.tensor,
    eps: float,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The gated norm of the prompts' rows, in place."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    values = tl.arange(0, SIZE)[None, :]
    columns = tl.program_id(0) * SIZE + values
    decodes, _, _, tokens = read_record(work, 0)
    rows = (decodes + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    gains = tl.load(gain + values).to(tl.float32)
    await_inputs(OVERLAP)
    at = out + rows * HEADS * SIZE + columns
    # The queries' scale was left until now, so that small reads keep their digits in float16.
    read = tl.load(at, rows < tokens, 0.0).to(tl.float32) * SIZE**-0.5
    z = tl.load(qkvz + rows * STRIDE + CHANNELS + columns, rows < tokens, 0.0).to(tl.float32)
    read *= tl.rsqrt(tl.sum(read * read, 1) / SIZE + eps)[:, None]
    tl.store(at, read * gains * silu(z), rows < tokens)
