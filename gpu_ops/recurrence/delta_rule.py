"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), with its convolution and its norm.

Each head has a matrix S of [key size, value size]. A token multiplies it by a decay, moves what it
holds for the token's key a share beta of the way to the token's value, and reads it with its query.

A layer's state is every head's S, and then a ring of the convolution's latest inputs, in which
position p has row p % width. So a token writes only a row that it doesn't read, and the heads that
share a key need not take turns.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_ops.recurrence.step import SCRATCH, LayerStates, RecurrentStep

L2_EPS = 1e-6  # The norms of queries and keys have this one, whatever the config says.
_TILE = 64
# These bound the float32 temporaries.
_DECODES_AT_A_TIME, _TOKENS_AT_A_TIME = 16, 512


class DeltaRule(NamedTuple):
    """One rank's share of a layer. Value heads that are neighbours share a key head."""

    key_heads: int
    key_size: int
    conv: Tensor  # [width, channels], where the channels are all queries, all keys and all values
    a_log: Tensor  # [value heads]
    dt_bias: Tensor
    gain: Tensor  # [value size], of the norm on each head's output
    eps: float
    first_word: int  # of the layer's part of a request's state

    @property
    def heads(self) -> int:
        return len(self.a_log)

    @property
    def value_size(self) -> int:
        return len(self.gain)

    @property
    def matrix_words(self) -> int:
        return self.heads * self.key_size * self.value_size

    @property
    def words(self) -> range:
        return range(self.first_word, self.first_word + self.matrix_words + self.conv.numel())


def delta_rule(
    qkvz: Tensor, ba: Tensor, layer: DeltaRule, step: RecurrentStep, pool: Tensor
) -> Tensor:
    out = qkvz.new_empty(len(qkvz), layer.heads * layer.value_size)
    # A step of decodes may be captured in a graph, so its spare rows are computed too.
    decodes = step.decodes if step.prompts else len(qkvz)
    records = step.work[1:]
    for first in range(0, decodes, _DECODES_AT_A_TIME):
        rows = slice(first, min(first + _DECODES_AT_A_TIME, decodes))
        is_real = torch.arange(rows.start, rows.stop, device=out.device) < step.work[0, 0]
        slots, starts = (records[rows, :2] * is_real[:, None]).unbind(1)
        tables = torch.where(is_real[:, None], step.tables[slots], SCRATCH)
        out[rows] = _advance(qkvz[rows, None], ba[rows, None], layer, starts, tables, pool)[:, 0]
    row = decodes
    for chunk, count in enumerate(step.prompts, decodes):
        slots, starts = records[chunk : chunk + 1, :2].unbind(1)
        for offset in range(0, count, _TOKENS_AT_A_TIME):
            rows = slice(row + offset, row + min(offset + _TOKENS_AT_A_TIME, count))
            inputs = qkvz[None, rows], ba[None, rows]
            where = starts + offset, step.tables[slots], pool
            out[rows] = _advance(*inputs, layer, *where, stores=step.save_inputs is None)[0]
        row += count
    return out


def _advance(
    qkvz: Tensor,
    ba: Tensor,
    layer: DeltaRule,
    starts: Tensor,
    tables: Tensor,
    pool: Tensor,
    stores: bool = True,
) -> Tensor:
    """Take some requests through equally many tokens. `qkvz` is [requests, tokens, outputs]."""
    (width, channels), heads = layer.conv.shape, layer.heads
    states = LayerStates(pool, tables, layer.words)
    states.words.masked_fill_(starts[:, None] == 0, 0)
    matrices = states.words[:, : layer.matrix_words].unflatten(1, (heads, layer.key_size, -1))
    ring = states.words[:, layer.matrix_words :].unflatten(1, (width, channels))

    qkv = _convolve(qkvz[..., :channels], layer.conv, ring, starts)
    qk, v = qkv.tensor_split([2 * layer.key_heads * layer.key_size], dim=2)
    qk = qk.unflatten(2, (-1, layer.key_size))
    qk = qk * (qk.square().sum(3, keepdim=True) + L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(heads // layer.key_heads, dim=2).chunk(2, dim=2)
    q, v = q * layer.key_size**-0.5, v.unflatten(2, (heads, -1))
    b, a = ba.float().chunk(2, dim=2)
    log_decay = -layer.a_log.exp() * F.softplus(a + layer.dt_bias)

    recur = _one_token if qkvz.shape[1] == 1 else _many_tokens
    by_head = [x.transpose(1, 2) for x in (q, k, v, log_decay[..., None], b.sigmoid()[..., None])]
    read = recur(matrices, *by_head).transpose(1, 2)
    if stores:
        states.store()
    normed = F.rms_norm(read, (layer.value_size,), eps=layer.eps) * layer.gain
    return normed.flatten(2) * F.silu(qkvz[..., channels:].float())


def _convolve(inputs: Tensor, conv: Tensor, ring: Tensor, starts: Tensor) -> Tensor:
    """The causal convolution of each channel, and SiLU. The ring is brought up to date."""
    tokens, width = inputs.shape[1], len(conv)
    requests = torch.arange(len(ring), device=ring.device)[:, None]
    # These are the rows of the `width` positions before each start, the oldest first.
    rows = (starts[:, None] + torch.arange(width, device=ring.device)) % width
    history = torch.cat([ring[requests, rows], inputs.float()], dim=1)
    ring[requests, (rows + tokens) % width] = history[:, -width:]
    total = history[:, width:] * conv[-1]
    for tap in range(width - 1):
        total.addcmul_(history[:, 1 + tap : 1 + tap + tokens], conv[tap])
    return F.silu(total)


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """`state` is updated in place. The others are [requests, heads, tokens, size or 1]."""
    state *= log_decay.exp()
    state.addcmul_(k.mT, beta * (v - k @ state))
    return q @ state


def _many_tokens(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    """The same as `_one_token` for each token in turn, but a tile of tokens at a time.

    What a token writes depends on what the tile's earlier tokens wrote. That is a triangular system
    of equations, whose matrix doesn't depend on the state, so all tiles' are inverted at once.
    """
    tokens = q.shape[2]
    tile = min(tokens, _TILE)
    # The tokens that fill up the last tile are zeros, so they neither decay the state nor write.
    q, k, v, log_decay, beta = (
        F.pad(x, (0, 0, 0, -tokens % tile)).unflatten(2, (-1, tile))
        for x in (q, k, v, log_decay, beta)
    )
    log_decay = log_decay.cumsum(3)  # from the tile's start
    between = (log_decay - log_decay.mT).clamp(max=0).exp().tril()
    system, scores = beta * (k @ k.mT) * between, (q @ k.mT) * between
    inverse = torch.linalg.solve_triangular(
        system, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    from_start, to_end = log_decay.exp(), between[..., -1, :, None]
    q, reading, writing = q * from_start, k * from_start, (k * to_end).mT
    reads = []
    for n in range(q.shape[2]):
        written = inverse[:, :, n] @ (v[:, :, n] - reading[:, :, n] @ state)
        reads.append(q[:, :, n] @ state + scores[:, :, n] @ written)
        state.mul_(from_start[:, :, n, -1:]).add_(writing[:, :, n] @ written)
    return torch.cat(reads, dim=2)[:, :, :tokens]
