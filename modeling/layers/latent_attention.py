"""DeepSeek's multi-head latent attention. The cache holds one short vector for each token.

Every head's key and value are linear in that *latent*, so neither is ever made. A head's key matrix
is absorbed into its query, and its value matrix is applied after attention. What is left is
attention with one KV head: its key is the latent followed by a rotated key that all heads share,
and its value is the latent. Every tensor-parallel rank caches all of it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from attention.description import AttentionDescription
from contracts.cache_kinds import CacheKind, FullCache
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

_INNER_EPS = 1e-6  # transformers gives the two inner norms this, whatever rms_norm_eps is.


@dataclass(frozen=True)
class LatentAttention(Mixer):
    module: str
    hidden_size: int
    num_heads: int
    query_rank: int  # Queries pass through a normalized vector of this size, unless it is 0.
    latent_size: int
    plain_size: int  # the dimensions of a query or key that RoPE leaves alone
    rotary_size: int  # and those after them, which it turns
    value_size: int
    rope: Rope
    bias: bool = False  # on the projections from and to the hidden state

    @property
    def cache(self) -> CacheKind:
        return FullCache()

    @property
    def key_size(self) -> int:
        """As it is cached."""
        return self.latent_size + self.rotary_size

    def heads(self, shard: Shard) -> range:
        return split_heads(self.num_heads, 1, shard.tp_size)[shard.tp_rank].queries

    def kv_heads(self, shard: Shard) -> range:
        return range(1)

    def token_shapes(self, shard: Shard) -> tuple[TokenShape, ...]:
        return ((1, self.key_size),)

    def attention(self, shard: Shard) -> AttentionDescription:
        return AttentionDescription(len(self.heads(shard)), 1, self.key_size, self.latent_size)

    def weights(self, shard: Shard) -> WeightTable:
        module, heads, hidden_size = self.module, self.heads(shard), self.hidden_size

        def by_head(size: int) -> tuple[int, range]:
            return self.num_heads * size, range(heads.start * size, heads.stop * size)

        queries = by_head(self.plain_size + self.rotary_size)
        down = [(f"{module}.kv_a_proj_with_mqa", self.key_size, range(self.key_size))]
        if rank := self.query_rank:
            down.insert(0, (f"{module}.q_a_proj", rank, range(rank)))
            table = column_parallel(f"{module}.q", [(f"{module}.q_b_proj", *queries)], rank, False)
            table[f"{module}.q_norm"] = whole_tensor(f"{module}.q_a_layernorm.weight", rank)
        else:
            source = f"{module}.q_proj", *queries
            table = column_parallel(f"{module}.q", [source], hidden_size, bias=False)
        table |= column_parallel(f"{module}.down", down, hidden_size, self.bias)
        table[f"{module}.norm"] = whole_tensor(f"{module}.kv_a_layernorm.weight", self.latent_size)
        # It is multiplied head by head and from both sides, which no packed layout allows.
        outputs, own = by_head(self.plain_size + self.value_size)
        up = Slice(f"{module}.kv_b_proj.weight", (outputs, self.latent_size), own)
        table[f"{module}.up"] = Weight([up], quantizable=False, adaptable=True)
        values = by_head(self.value_size)
        return table | row_parallel(f"{module}.o_proj", hidden_size, *values, self.bias, shard)

    def attention_group(
        self, backend: AttentionBackend, shard: Shard, device: Device
    ) -> AttentionGroup:
        from attention.cache_group import AttentionGroup

        rope, size = self.rope, self.rotary_size
        return AttentionGroup(backend, 0, rope.frequencies(size), rope.magnitudes(size))

    def load(
        self, rank: RankWeights, group: AttentionGroup, place: LayerPlace, next_weight: str
    ) -> LoadedLatentAttention:
        return LoadedLatentAttention(self, rank, group, place, next_weight)


class LoadedLatentAttention:
    def __init__(
        self,
        spec: LatentAttention,
        rank: RankWeights,
        group: AttentionGroup,
        place: LayerPlace,
        next_weight: str,
    ) -> None:
        from gpu_ops.torch_ops import LatentForm

        self._spec, self._rank, self._group, self._place = spec, rank, group, place
        module, self._heads = spec.module, len(spec.heads(rank.shard))
        self._down = rank.linear(f"{module}.down", next_weight=f"{module}.q")
        self._q = rank.linear(f"{module}.q", next_weight=f"{module}.up")
        self._q_norm = rank.norm(f"{module}.q_norm", _INNER_EPS) if spec.query_rank else None
        self._out = rank.linear(f"{module}.o_proj", next_weight)
        self._up = rank.linear(f"{module}.up")
        up = self._up.weight.unflatten(0, (self._heads, -1))
        kv_scales = rank.tensors.get(f"{module}.kv_scales")
        scale = spec.rope.score_gain() * (spec.plain_size + spec.rotary_size) ** -0.5
        self._form = LatentForm(
            norm=rank.norm(f"{module}.norm", _INNER_EPS),
            key_weights=up[:, : spec.plain_size],
            value_weights=up[:, spec.plain_size :],
            interleaved=spec.rope.interleaved,
            query_scale=scale * spec.key_size**0.5,  # The backend divides by that root.
            kv_scale=None if kv_scales is None else kv_scales[0],  # K's, since V is part of K
        )
        self._token_shapes = spec.token_shapes(rank.shard)
        shares = split_heads(spec.num_heads, 1, rank.shard.tp_size)
        self._widths = [len(share.queries) * spec.value_size for share in shares]

    def __call__(self, normed: Normed, batch: ForwardBatch) -> Branch:
        spec, rank, place, ops = self._spec, self._rank, self._place, self._rank.ops
        [pool] = batch.cached(place, self._token_shapes)
        down = ops.project(normed.x, self._down, normed.norm)
        if self._q_norm:
            normed = Normed(down[:, : spec.query_rank].contiguous(), self._q_norm)
        projected = ops.project(normed.x, self._q, normed.norm).unflatten(1, (self._heads, -1))
        queries = ops.absorb_and_store(
            projected,
            down[:, spec.query_rank :],
            batch.rotations[place.group],
            batch.slot_mappings[place.group],
            pool,
            self._form,
        )
        if lora := self._up.active_lora:
            ops.absorb_lora(queries, projected, self._form, lora)

        def compute(onto: Tensor | None) -> Tensor:
            attended = self._group.attend(place.index, queries, pool, pool[..., : spec.latent_size])
            if batch.kept_rows is not None:
                attended = attended.index_select(0, batch.kept_rows)
            values = ops.expand_values(attended, self._form)
            if lora:
                ops.expand_lora(values, attended, self._form, lora)
            return rank.project_split_inputs(values.flatten(1), self._out, self._widths, onto)

        return Branch(compute, rank.collectives, batch.kept_rows)
