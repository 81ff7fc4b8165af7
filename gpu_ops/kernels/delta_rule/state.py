"""What the kernels for decodes and for prompts share: the work list, the states and the gates."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpu_ops.kernels.chips import overlapping
from gpu_ops.recurrence import delta_rule, step
from gpu_ops.recurrence.delta_rule import DeltaRule
from gpu_ops.recurrence.step import RecurrentStep

L2_EPS = tl.constexpr(delta_rule.L2_EPS)
_RECORD, _SCRATCH = tl.constexpr(step.RECORD), tl.constexpr(step.SCRATCH)


def suits(key_size: int, value_size: int, conv_width: int) -> bool:
    """Published models have heads of 128 and a width of 4."""
    return key_size == value_size and key_size in (16, 32, 64, 128) and conv_width in (2, 4, 8)


def layer_arguments(layer: DeltaRule) -> dict[str, Any]:
    """For every kernel."""
    return {
        "KEY_HEADS": layer.key_heads,
        "HEADS": layer.heads,
        "SIZE": layer.key_size,
        **overlapping(layer.gain.device),
    }


def state_arguments(layer: DeltaRule, step: RecurrentStep, pool: Tensor) -> dict[str, Any]:
    """For the kernels that call `locate`.

    They must not be specialized for `pool_blocks`, since they are compiled before the pool exists.
    """
    block_pages, pool_blocks, page_words = pool.shape
    return {
        "pool": pool,
        "tables": step.tables,
        "pool_blocks": pool_blocks,
        "first_word": layer.first_word,
        "TABLE_STRIDE": step.tables.stride(0),
        "BLOCK_PAGES": block_pages,
        "PAGE_WORDS": page_words,
    }


@triton.jit
def read_record(work: tl.tensor, index: tl.tensor) -> tl.tuple:
    at = work + index * _RECORD
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def locate(
    pool: tl.tensor,
    table: tl.tensor,  # the request's
    pool_blocks: tl.tensor,
    rows: tl.tensor,  # the word of the state at which each starts, a multiple of COLUMNS
    COLUMNS: tl.constexpr,
    BLOCK_PAGES: tl.constexpr,
    PAGE_WORDS: tl.constexpr,
) -> tl.tuple:
    """The addresses of some rows of words, and whether each may be written."""
    # If no row crosses the end of a page, one look-up serves all of its columns.
    WHOLE_ROWS: tl.constexpr = PAGE_WORDS % COLUMNS == 0
    columns = tl.arange(0, COLUMNS)[None, :]
    words = rows if WHOLE_ROWS else rows + columns
    words = words.to(tl.uint32)  # Signed division takes more instructions.
    page = words // PAGE_WORDS
    block = tl.load(table + page // BLOCK_PAGES)
    page_in_pool = (page % BLOCK_PAGES * pool_blocks + block).to(tl.int64)
    at = pool + page_in_pool * PAGE_WORDS + words % PAGE_WORDS
    if WHOLE_ROWS:
        at = tl.multiple_of(at, [16, 16]) + columns
    return at, block != _SCRATCH


@triton.jit
def gates(b: tl.tensor, a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tl.tuple:
    """Beta, and the logarithm of the decay."""
    x = a.to(tl.float32) + dt_bias
    # Long memories have a very negative x, where log(1 + small) would lose most of its digits.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))
    softplus = tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
    return tl.sigmoid(b.to(tl.float32)), -tl.exp(a_log) * softplus


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)
