"""Grouped-query attention with RoPE, over all earlier tokens or a sliding window of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from attention.description import AttentionDescription
from contracts.cache_kinds import CacheKind, FullCache, WindowCache
from contracts.hardware import Device
from contracts.shard import Shard
from modeling.checkpoint.slices import (
    Slice,
    Weight,
    WeightTable,
    column_parallel,
    row_parallel,
    whole_tensor,
)
from modeling.layers.interface import ForwardBatch, Mixer, Normed, TokenShape
from modeling.layers.residual import Branch
from modeling.layers.rope import Rope
from modeling.parallel.splits import split_heads

if TYPE_CHECKING:
    from torch import Tensor

    from attention.cache_group import AttentionGroup
    from attention.interface import AttentionBackend
    from kv.layout import LayerPlace
    from modeling.layers.rank_weights import RankWeights


@dataclass(frozen=True)
class Attention(Mixer):
    module: str
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    window: int = 0  # A token sees this many tokens, itself included. 0 is all.
    scale: float | None = None  # of the scores, if it isn't 1 / sqrt(head size)
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float | None = None  # If set, each head's query and key are normalized.
    qk_norm_offset: float = 0.0  # as in `RmsNorm`
    sinks: bool = False  # Each head has a learned logit that only joins its softmax's denominator.
    value_norm: bool = False  # With `qk_norm_eps`, each value is normalized too, with no gain.
    # The checkpoint has no v_proj, and values start as the keys do. K's rows are then loaded twice,
    # which adds 0.4% to what Gemma 4 reads in a step, and spares every kernel a case.
    values_from_k_proj: bool = False
    # In q_proj, each head's query is followed by a gate, whose sigmoid multiplies its output.
    output_gate: bool = False

    @property
    def cache(self) -> CacheKind:
        return WindowCache(self.window) if self.window else FullCache()

    def heads(self, shard: Shard) -> range:
        return split_heads(self.num_heads, self.num_kv_heads, shard.tp_size)[shard.tp_rank].queries

    def kv_heads(self, shard: Shard) -> range:
        return split_heads(self.num_heads, self.num_kv_heads, shard.tp_size)[shard.tp_rank].keys

    def token_shapes(self, shard: Shard) -> tuple[TokenShape, ...]:
        shape = len(self.kv_heads(shard)), self.head_size
        return shape, shape

    def weights(self, shard: Shard) -> WeightTable:
        module, size = self.module, self.head_size
        heads, kv_heads = self.heads(shard), self.kv_heads(shard)
        queries = self.num_heads * size, range(heads.start * size, heads.stop * size)
        keys = self.num_kv_heads * size, range(kv_heads.start * size, kv_heads.stop * size)
        qkv = [(f"{module}.q_proj", *queries), (f"{module}.k_proj", *keys)]
        qkv.append((f"{module}.{'k_proj' if self.values_from_k_proj else 'v_proj'}", *keys))
        if self.output_gate:  # In memory the queries lie together, and the gates come last.
            starts = range(2 * heads.start * size, 2 * heads.stop * size, size)
            halves = [(f"{module}.q_proj", 2 * queries[0], range(n, n + size)) for n in starts]
            qkv = [*halves[::2], *qkv[1:], *halves[1::2]]
        table = column_parallel(f"{module}.qkv", qkv, self.hidden_size, self.qkv_bias)
        table |= row_parallel(f"{module}.o_proj", self.hidden_size, *queries, self.out_bias, shard)
        if self.qk_norm_eps is not None:
            for name in (f"{module}.q_norm", f"{module}.k_norm"):
                table[name] = whole_tensor(f"{name}.weight", size, offset=self.qk_norm_offset)
        if self.sinks:
            own = Slice(f"{module}.sinks", (self.num_heads,), heads)
            table[f"{module}.sinks"] = Weight([own], dtype="float32")
        return table

    @property
    def key_gain(self) -> float:
        """Backends scale scores by 1 / sqrt(head size).

        Any other scale is shared between the query and the key as they are rotated, which costs
        nothing and suits every backend.
        """
        return 1.0 if self.scale is None else (self.scale * self.head_size**0.5) ** 0.5

    def rope_tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The frequency and the length of each pair's rotation."""
        magnitudes = self.rope.magnitudes(self.head_size) * self.key_gain
        return self.rope.frequencies(self.head_size), magnitudes

    def attention(self, shard: Shard) -> AttentionDescription:
        heads, kv_heads, size = len(self.heads(shard)), len(self.kv_heads(shard)), self.head_size
        return AttentionDescription(heads, kv_heads, size, size, self.window, self.sinks)

    def attention_group(
        self, backend: AttentionBackend, shard: Shard, device: Device
    ) -> AttentionGroup:
        from attention.cache_group import AttentionGroup

        return AttentionGroup(backend, self.window, *self.rope_tables())

    def load(
        self, rank: RankWeights, group: AttentionGroup, place: LayerPlace, next_weight: str
    ) -> LoadedAttention:
        return LoadedAttention(self, rank, group, place, next_weight)


class LoadedAttention:
    def __init__(
        self,
        spec: Attention,
        rank: RankWeights,
        group: AttentionGroup,
        place: LayerPlace,
        next_weight: str,
    ) -> None:
        self._rank, self._group, self._place = rank, group, place
        module = spec.module
        self._qkv = rank.linear(f"{module}.qkv", next_weight=f"{module}.o_proj")
        self._out = rank.linear(f"{module}.o_proj", next_weight)
        self._qk_norms = None
        if (eps := spec.qk_norm_eps) is not None:
            self._qk_norms = rank.norm(f"{module}.q_norm", eps), rank.norm(f"{module}.k_norm", eps)
        self._kv_scales = rank.tensors.get(f"{module}.kv_scales")  # [2, KV heads], for an FP8 pool
        self._token_shapes = spec.token_shapes(rank.shard)
        self._sinks = rank.tensors.get(f"{module}.sinks")
        self._value_norm, self._output_gate = spec.value_norm, spec.output_gate
        self._interleaved = spec.rope.interleaved
        self._rotary_size = spec.rope.rotary_size(spec.head_size)
        shares = split_heads(spec.num_heads, spec.num_kv_heads, rank.shard.tp_size)
        self._widths = [len(share.queries) * spec.head_size for share in shares]

    def __call__(self, normed: Normed, batch: ForwardBatch) -> Branch:
        """The tokens' KV is stored at once, since even a row that isn't kept must leave it."""
        rank, place = self._rank, self._place
        keys, values = batch.cached(place, self._token_shapes)
        qkv, gates = rank.ops.project(normed.x, self._qkv, normed.norm), None
        if self._output_gate:
            qkv, gates = qkv.tensor_split([-self._widths[rank.shard.tp_rank]], dim=1)
        queries = rank.ops.rotate_and_store(
            qkv,
            batch.rotations[place.group],
            batch.slot_mappings[place.group],
            keys,
            values,
            self._qk_norms,
            self._kv_scales,
            self._interleaved,
            self._rotary_size,
            self._value_norm,
        )

        def compute(onto: Tensor | None) -> Tensor:
            attended = self._group.attend(place.index, queries, keys, values, self._sinks)
            if gates is not None:
                attended = rank.ops.sigmoid_gate(attended.flatten(1), gates).view(attended.shape)
            if batch.kept_rows is not None:
                attended = attended.index_select(0, batch.kept_rows)
            if self._kv_scales is not None:
                attended.unflatten(1, (keys.shape[2], -1)).mul_(self._kv_scales[1, :, None, None])
            return rank.project_split_inputs(attended.flatten(1), self._out, self._widths, onto)

        return Branch(compute, rank.collectives, batch.kept_rows)
