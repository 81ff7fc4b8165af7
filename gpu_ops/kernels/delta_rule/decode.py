"""A token of each decoding request, from the convolution to the gated norm, in one kernel.

A program holds one head's whole state in its registers, so it reads and writes it once.
"""

import math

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
from gpu_ops.recurrence.step import RecurrentStep

# Two programs then fit a processor's registers, and one computes while the other waits for memory.
_OPTIONS, _PER_PROCESSOR = {"num_warps": 4}, 2


def decode(
    qkvz: Tensor, ba: Tensor, layer: DeltaRule, step: RecurrentStep, pool: Tensor, out: Tensor
) -> None:
    # Programs take several heads in turn, since a mixed step may have far fewer decodes than rows.
    programs = min(len(qkvz) * layer.heads, _PER_PROCESSOR * chip(out.device).processors)
    # A state is read in runs of words that no page's end divides, so few addresses take registers.
    # Counting the layer's own size gives every layer the same length of run, and so one kernel.
    run = math.gcd(pool.shape[2], layer.key_size**2, layer.words.start, len(layer.words))
    _decode[(programs,)](
        qkvz,
        ba,
        layer.conv,
        layer.a_log,
        layer.dt_bias,
        layer.gain,
        out,
        step.work,
        layer.eps,
        QKVZ_STRIDE=qkvz.stride(0),
        BA_STRIDE=ba.stride(0),
        WIDTH=len(layer.conv),
        RUN=max(run, layer.key_size),
        **state_arguments(layer, step, pool),
        **layer_arguments(layer),
        **_OPTIONS,
    )


@triton.jit(do_not_specialize=["pool_blocks"])
def _decode(
    qkvz: tl.tensor,
    ba: tl.tensor,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    eps: float,
    pool: tl.tensor,
    tables: tl.tensor,
    pool_blocks: int,
    first_word: int,
    QKVZ_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_PAGES: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * SIZE
    dims = tl.arange(0, SIZE)
    # A head's query, key, value and gate are the four rows of one tile. The gate isn't convolved.
    parts = tl.arange(0, 4)[:, None]
    items = tl.load(work) * HEADS
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), disable_licm=True):
        row, head = item // HEADS, item % HEADS
        slot, position, _, _ = read_record(work, 1 + row)
        table = tables + slot * TABLE_STRIDE
        # No other kernel of the step writes this state, so it is read while the one before ends.
        runs = first_word + head * SIZE * SIZE + tl.arange(0, SIZE * SIZE // RUN)[:, None] * RUN
        at, writable = locate(pool, table, pool_blocks, runs, RUN, BLOCK_PAGES, PAGE_WORDS)
        state = tl.reshape(tl.load(at, position > 0, 0.0), (SIZE, SIZE))
        as_key = parts * KEY_HEADS + head // (HEADS // KEY_HEADS)
        firsts = tl.where(parts < 2, as_key, 2 * KEY_HEADS + (parts - 2) * HEADS + head) * SIZE
        convolved = tl.minimum(firsts, CHANNELS - SIZE)
        ring = first_word + HEADS * SIZE * SIZE + convolved
        taps = conv + (WIDTH - 1) * CHANNELS + convolved + dims[None, :]
        total = tl.zeros((4, SIZE), tl.float32)
        for age in tl.static_range(1, WIDTH):
            turn = ring + (position + WIDTH - age) % WIDTH * CHANNELS
            earlier = locate(pool, table, pool_blocks, turn, SIZE, BLOCK_PAGES, PAGE_WORDS)[0]
            total += tl.load(earlier, position >= age, 0.0) * tl.load(taps - age * CHANNELS)
        turn = ring + position % WIDTH * CHANNELS
        oldest, replaced = locate(pool, table, pool_blocks, turn, SIZE, BLOCK_PAGES, PAGE_WORDS)
        last_taps, gains = tl.load(taps), tl.load(gain + dims)
        head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
        await_inputs(OVERLAP)

        new = tl.load(qkvz + row * QKVZ_STRIDE + firsts + dims[None, :]).to(tl.float32)
        b = ba + row * BA_STRIDE + head
        beta, log_decay = gates(tl.load(b), tl.load(b + HEADS), head_a_log, head_dt_bias)
        tl.store(oldest, new, replaced & (parts < 3))  # Heads that share a key write the same.
        x = silu(tl.where(parts < 3, total + new * last_taps, new))
        x *= tl.where(parts < 2, tl.rsqrt(tl.sum(x * x, 1) + L2_EPS)[:, None], 1.0)
        qv, kz = tl.split(tl.reshape(tl.trans(x), (SIZE, 2, 2)))
        q, v = tl.split(qv)
        k, z = tl.split(kz)

        state *= tl.exp(log_decay)
        state += k[:, None] * (beta * (v - tl.sum(k[:, None] * state, 0)))[None, :]
        tl.store(at, tl.reshape(state, at.shape), writable)
        read = tl.sum(q[:, None] * state, 0) * SIZE**-0.5
        read *= tl.rsqrt(tl.sum(read * read) / SIZE + eps) * gains * z
        tl.store(out + item * SIZE + dims, read)
    await_inputs(OVERLAP)  # The next kernel relies on this wait, even by a program with no work.
