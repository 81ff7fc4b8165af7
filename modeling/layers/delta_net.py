"""Gated DeltaNet: a mixer whose memory of all earlier tokens is a state of fixed size.

`gpu_ops/recurrence/delta_rule.py` has the arithmetic. Heads don't mix until the last projection,
so tensor-parallel ranks share them out as they do attention's, and each keeps its own heads' state.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from contracts.cache_kinds import CacheKind, StateCache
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
from modeling.parallel.splits import split_heads

if TYPE_CHECKING:
    from torch import Tensor

    from attention.cache_group import GroupSetup, RecurrentGroup
    from kv.layout import LayerPlace
    from modeling.layers.rank_weights import RankWeights

# A product is much slower unless its number of outputs is a multiple of this.
_ALIGNED_OUTPUTS = 8


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    module: str
    hidden_size: int
    num_heads: int  # of values, each with a state
    num_key_heads: int  # of queries and keys, each shared by some value heads
    head_size: int  # of a value
    key_size: int
    conv_width: int
    eps: float

    @property
    def cache(self) -> CacheKind:
        return StateCache()

    def heads(self, shard: Shard) -> range:
        return split_heads(self.num_heads, self.num_key_heads, shard.tp_size)[shard.tp_rank].queries

    def kv_heads(self, shard: Shard) -> range:
        return split_heads(self.num_heads, self.num_key_heads, shard.tp_size)[shard.tp_rank].keys

    def token_shapes(self, shard: Shard) -> tuple[TokenShape, ...]:
        return ()

    def state_words(self, shard: Shard) -> int:
        matrices = len(self.heads(shard)) * self.key_size * self.head_size
        return matrices + self.conv_width * sum(map(len, self._channels(shard)))

    def weights(self, shard: Shard) -> WeightTable:
        module, hidden, heads = self.module, self.hidden_size, self.heads(shard)
        values = self.num_heads * self.head_size, _span(heads, self.head_size)
        channels = 2 * self.num_key_heads * self.key_size + self.num_heads * self.head_size
        qkv = [(f"{module}.in_proj_qkv", channels, own) for own in self._channels(shard)]
        qkvz = [*qkv, (f"{module}.in_proj_z", *values)]
        table = column_parallel(f"{module}.qkvz", qkvz, hidden, bias=False)

        # Errors in the gates build up in the state, so most quantizers leave these in 16 bits.
        ba = [Slice(f"{module}.in_proj_{x}.weight", (self.num_heads, hidden), heads) for x in "ba"]
        follows = f"{module}.qkvz" if 2 * len(heads) % _ALIGNED_OUTPUTS == 0 else None
        table[f"{module}.ba"] = Weight(ba, quantizable=False, adaptable=True, follows=follows)

        taps = [
            Slice(f"{module}.conv1d.weight", (channels, 1, self.conv_width), own, tap=tap)
            for tap in range(self.conv_width)
            for own in self._channels(shard)
        ]
        table[f"{module}.conv"] = Weight(taps, quantizable=False)
        for name in (f"{module}.A_log", f"{module}.dt_bias"):
            table[name] = Weight([Slice(name, (self.num_heads,), heads)], dtype="float32")
        table[f"{module}.norm"] = whole_tensor(f"{module}.norm.weight", self.head_size)
        return table | row_parallel(f"{module}.out_proj", hidden, *values, False, shard)

    def _channels(self, shard: Shard) -> list[range]:
        """The rank's queries, keys and values, among the convolution's channels."""
        key_heads, keys = self.kv_heads(shard), self.num_key_heads * self.key_size
        return [
            _span(key_heads, self.key_size),
            _span(key_heads, self.key_size, first=keys),
            _span(self.heads(shard), self.head_size, first=2 * keys),
        ]

    def recurrent_group(self, setup: GroupSetup, shard: Shard, device: Device) -> RecurrentGroup:
        from attention.cache_group import RecurrentGroup
        from gpu_ops.selection import ops_for

        sizes = self.key_size, self.head_size, self.conv_width
        return RecurrentGroup(setup, graphs_prompts=ops_for(device).has_delta_rule_kernels(*sizes))

    def load(
        self, rank: RankWeights, group: RecurrentGroup, place: LayerPlace, next_weight: str
    ) -> LoadedDeltaNet:
        return LoadedDeltaNet(self, rank, group, place, next_weight)


def _span(heads: range, size: int, first: int = 0) -> range:
    return range(first + heads.start * size, first + heads.stop * size)


class LoadedDeltaNet:
    def __init__(
        self,
        spec: GatedDeltaNet,
        rank: RankWeights,
        group: RecurrentGroup,
        place: LayerPlace,
        next_weight: str,
    ) -> None:
        from gpu_ops.recurrence.delta_rule import DeltaRule

        self._rank, self._group, module = rank, group, spec.module
        self._qkvz = rank.linear(f"{module}.qkvz", next_weight=f"{module}.out_proj")
        self._ba = rank.linear(f"{module}.ba") if f"{module}.ba" in rank.table else None
        self._out = rank.linear(f"{module}.out_proj", next_weight)
        self._rule = DeltaRule(
            key_heads=len(spec.kv_heads(rank.shard)),
            key_size=spec.key_size,
            conv=rank.tensors[f"{module}.conv"].view(spec.conv_width, -1),
            a_log=rank.tensors[f"{module}.A_log"],
            dt_bias=rank.tensors[f"{module}.dt_bias"],
            gain=rank.tensors[f"{module}.norm"],
            eps=spec.eps,
            first_word=place.first_word,
        )
        shares = split_heads(spec.num_heads, spec.num_key_heads, rank.shard.tp_size)
        self._widths = [len(share.queries) * spec.head_size for share in shares]

    def __call__(self, normed: Normed, batch: ForwardBatch) -> Branch:
        """The states advance at once, since even a row that isn't kept must be part of them."""
        rank = self._rank
        qkvz = rank.ops.project(normed.x, self._qkvz, normed.norm)
        if self._ba:
            ba = rank.ops.project(normed.x, self._ba, normed.norm)
        else:
            qkvz, ba = qkvz.tensor_split([-2 * self._rule.heads], dim=1)
        if save_inputs := self._group.step.save_inputs:
            save_inputs(self._rule, qkvz, ba)
        mixed = rank.ops.delta_rule(qkvz, ba, self._rule, self._group.step, batch.pages)

        def compute(onto: Tensor | None) -> Tensor:
            kept = mixed if batch.kept_rows is None else mixed.index_select(0, batch.kept_rows)
            return rank.project_split_inputs(kept, self._out, self._widths, onto)

        return Branch(compute, rank.collectives, batch.kept_rows)
