"""The dense feed-forward part: down(activation(gate(x)) * up(x))."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from contracts.shard import Shard
from modeling.checkpoint.slices import WeightTable, column_parallel, row_parallel
from modeling.layers.interface import FeedForward, LoadedFeedForward, Normed
from modeling.layers.residual import Branch
from modeling.parallel.splits import split_columns

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.layers.rank_weights import RankWeights


@dataclass(frozen=True)
class GatedMlp(FeedForward):
    module: str
    hidden_size: int
    intermediate_size: int
    bias: bool = False
    gelu: bool = False  # The activation is GELU's tanh form, and not SiLU.
    fused_gate_up: bool = False  # The checkpoint has one tensor for both, with the gate first.

    @property
    def first_weight(self) -> str:
        return f"{self.module}.gate_up"

    def columns(self, shard: Shard) -> range:
        return split_columns(self.intermediate_size, shard.tp_size)[shard.tp_rank]

    def weights(self, shard: Shard) -> WeightTable:
        module, size, own = self.module, self.intermediate_size, self.columns(shard)
        if self.fused_gate_up:
            ups = range(size + own.start, size + own.stop)
            sources = [(f"{module}.gate_up_proj", 2 * size, span) for span in (own, ups)]
        else:
            sources = [(f"{module}.gate_proj", size, own), (f"{module}.up_proj", size, own)]
        gate_up = column_parallel(f"{module}.gate_up", sources, self.hidden_size, self.bias)
        down = row_parallel(f"{module}.down_proj", self.hidden_size, size, own, self.bias, shard)
        return gate_up | down

    def activation_size(self, shard: Shard) -> int:
        return 3 * len(self.columns(shard))

    def load(self, rank: RankWeights) -> LoadedMlp:
        return LoadedMlp(self, rank)


class LoadedMlp(LoadedFeedForward):
    def __init__(self, spec: GatedMlp, rank: RankWeights) -> None:
        self._rank, self._gelu = rank, spec.gelu
        self._gate_up = rank.linear(spec.first_weight, next_weight=f"{spec.module}.down_proj")
        self._down = rank.linear(f"{spec.module}.down_proj")
        shares = split_columns(spec.intermediate_size, rank.shard.tp_size)
        self._widths = [len(columns) for columns in shares]

    def __call__(self, normed: Normed) -> Branch:
        return Branch(lambda onto: self.down(self.gate_up(normed), onto), self._rank.collectives)

    def gate_up(self, normed: Normed) -> Tensor:
        return self._rank.ops.project_gated(normed.x, self._gate_up, normed.norm, self._gelu)

    def down(self, activations: Tensor, onto: Tensor | None) -> Tensor:
        return self._rank.project_split_inputs(activations, self._down, self._widths, onto)
