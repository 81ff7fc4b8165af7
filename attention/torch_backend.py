"""Attention through `scaled_dot_product_attention` on gathered keys. It runs anywhere."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from attention.choice import GATHERED_KEYS
from attention.description import AttentionDescription
from attention.gathering import gather
from attention.interface import AttentionBackend, AttentionBatch
from gpu_ops.transfer import upload

_MASK_ENTRIES = 2**24  # for a run of prefill queries
_SINK_COLUMNS = 8  # One is used, but torch's fused kernels need a multiple of 8.


@dataclass(frozen=True)
class _Decodes:
    rows: Tensor  # [requests]
    slot_mapping: Tensor  # [requests, longest]
    behind: Tensor  # [requests, 1, 1, longest]: how far each key lies before the query


@dataclass(frozen=True)
class _Chunk:
    rows: slice
    slot_mapping: Tensor  # of the keys that it sees, which end with its own


class TorchAttention(AttentionBackend):
    @classmethod
    def refusal(cls, layer: AttentionDescription) -> str | None:
        return None

    def prepare(self, batch: AttentionBatch) -> None:
        super().prepare(batch)
        lengths, first_rows = batch.lengths, batch.first_rows
        self._first_seen = first_seen = batch.first_seen(self.setup.reach)
        seen = (lengths - first_seen)[: batch.decodes]
        self._decodes = [self._group(rows) for rows in _similar(seen)]
        self._chunks = [
            _Chunk(
                slice(first_rows[n], first_rows[n] + batch.counts[n]),
                self._slot_mapping(n, np.arange(first_seen[n], lengths[n])),
            )
            for n in range(batch.decodes, len(lengths))
        ]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        return self._attend(queries, keys, values, window, None)

    def attend_with_sinks(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int, sinks: Tensor
    ) -> Tensor:
        return self._attend(queries, keys, values, window, sinks)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int, sinks: Tensor | None
    ) -> Tensor:
        setup = self.setup
        out = queries.new_empty(len(queries), setup.heads, setup.value_size)
        if sinks is not None:
            queries = _with_sink_logits(queries, sinks)
        # [rows, KV heads, heads of a group, head size]
        q, o = (tensor.unflatten(1, (setup.kv_heads, -1)) for tensor in (queries, out))
        for group in self._decodes:
            k, v = (x.transpose(1, 2) for x in self._gather(keys, values, group.slot_mapping))
            o[group.rows] = self._softmax(q[group.rows], k, v, _visible(group.behind, window))
        for chunk in self._chunks:
            k, v = self._gather(keys, values, chunk.slot_mapping)
            self._prefill(q[chunk.rows], k, v, o[chunk.rows], len(chunk.slot_mapping), window)
        return out

    def _gather(self, keys: Tensor, values: Tensor, slot_mapping: Tensor) -> tuple[Tensor, Tensor]:
        """Both have one size, as torch's fused kernels need, and the sink comes last in each."""
        setup = self.setup
        k = gather(keys, slot_mapping, setup.dtype)
        v = k if setup.latent_values else gather(values, slot_mapping, setup.dtype)
        if setup.sinks:
            k, v = (pad(x, (0, _SINK_COLUMNS, 0, 0, 0, 1)) for x in (k, v))
            k[..., -1, :, setup.head_size] = setup.head_size**0.5  # This undoes the scale.
        return k, v

    def _softmax(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        """Without a mask it is causal."""
        setup = self.setup
        if mask is not None and setup.sinks:
            mask = pad(mask, (0, 1), value=True)
        out = scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=setup.head_size**-0.5
        )
        return out[..., : setup.value_size]

    def _prefill(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, length: int, window: int
    ) -> None:
        """Queries that are the last `len(q)` of `length` tokens."""
        count = len(q)
        # KV heads become the batch, and a stride of 0 repeats each over its group without a copy.
        q, out = q.permute(1, 2, 0, 3), out.permute(1, 2, 0, 3)
        k, v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
        if count == length and not window and not self.setup.sinks:
            out.copy_(self._softmax(q, k, v, None))
            return
        positions = torch.arange(length, dtype=torch.int32, device=q.device)
        run = max(1, _MASK_ENTRIES // length)
        for first in range(0, count, run):
            rows = slice(first, first + run)
            mask = _visible(positions[length - count :][rows, None] - positions, window)
            out[:, :, rows] = self._softmax(q[:, :, rows], k, v, mask)

    def _group(self, rows: np.ndarray) -> _Decodes:
        first, last = self._first_seen[rows, None], self.batch.starts[rows, None]
        positions = first + np.arange((last - first).max() + 1)
        # Padding repeats a real key: a mask can't hide NaN.
        slot_mapping = self._slot_mapping(rows[:, None], np.minimum(positions, last))
        behind = upload(last - positions, self.setup.device)[:, None, None]
        return _Decodes(upload(rows, self.setup.device), slot_mapping, behind)

    def _slot_mapping(self, chunks: int | np.ndarray, positions: np.ndarray) -> Tensor:
        size = self.setup.block_size
        blocks = self.batch.host_tables[self.batch.slots[chunks], positions // size]
        return upload(blocks.astype(np.int64) * size + positions % size, self.setup.device)


def _similar(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Groups of rows that are worth padding to one length."""
    order = np.argsort(-lengths)
    while len(order):
        longest = lengths[order[0]]
        close = np.count_nonzero(lengths[order] >= longest // 2 - 64)
        count = max(1, min(close, GATHERED_KEYS // longest))
        yield order[:count]
        order = order[count:]


def _visible(behind: Tensor, window: int) -> Tensor:
    return (behind >= 0) & (behind < window) if window else behind >= 0


def _with_sink_logits(queries: Tensor, sinks: Tensor) -> Tensor:
    """Each head's logit goes in a further column, in which only the sink's key is not zero."""
    widened = pad(queries, (0, _SINK_COLUMNS))
    widened[:, :, queries.shape[2]] = sinks
    return widened
