"""Penalties and grammar masks, applied in place to the rows of logits that have them."""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096


def penalize(logits: Tensor, rows: Tensor, seen: Tensor, penalties: Tensor) -> None:
    vocab = logits.shape[1]
    _penalize[(triton.cdiv(vocab, _TILE), len(rows))](logits, rows, seen, penalties, vocab, _TILE)


def mask(logits: Tensor, rows: Tensor, bits: Tensor) -> None:
    vocab = logits.shape[1]
    _mask[(triton.cdiv(vocab, _TILE), len(rows))](logits, rows, bits, vocab, bits.shape[1], _TILE)


@triton.jit
def _penalize(
    logits: tl.tensor,
    rows: tl.tensor,
    seen: tl.tensor,
    penalties: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tokens, entry = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    marks = tl.load(seen + tl.load(rows + 2 * entry + 1) * VOCAB + tokens, tokens < VOCAB, 0)
    where = logits + tl.load(rows + 2 * entry) * VOCAB + tokens
    presence, frequency = tl.load(penalties + 3 * entry), tl.load(penalties + 3 * entry + 1)
    repetition = tl.load(penalties + 3 * entry + 2)
    values = tl.load(where, marks > 0, 0.0)
    values = tl.where(values > 0, values / repetition, values * repetition)
    values -= frequency * (marks >> 1) + tl.where(marks > 1, presence, 0.0)
    tl.store(where, values, marks > 0)


@triton.jit
def _mask(
    logits: tl.tensor,
    rows: tl.tensor,
    bits: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tokens, entry = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1)
    words = tl.load(bits + entry * WORDS + tokens // 32, tokens < VOCAB, -1)
    forbidden = (words >> (tokens % 32)) & 1 == 0
    tl.store(logits + tl.load(rows + entry) * VOCAB + tokens, float("-inf"), forbidden)
