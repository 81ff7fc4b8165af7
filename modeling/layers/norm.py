"""RMSNorm, before a part or after it, and a learned factor on a layer's output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from contracts.shard import Shard
from modeling.checkpoint.slices import WeightTable, whole_tensor
from modeling.layers.interface import Normed, Part

if TYPE_CHECKING:
    from torch import Tensor

    from gpu_ops.torch_ops import Term
    from modeling.layers.rank_weights import RankWeights


@dataclass(frozen=True)
class RmsNorm(Part):
    module: str
    size: int
    eps: float
    offset: float = 0.0  # The gain is this plus the checkpoint's weight.

    def weights(self, shard: Shard) -> WeightTable:
        return {self.module: whole_tensor(f"{self.module}.weight", self.size, offset=self.offset)}

    def load(self, rank: RankWeights) -> LoadedNorm:
        return LoadedNorm(self, rank)


@dataclass(frozen=True)
class LayerScalar(Part):
    name: str

    def weights(self, shard: Shard) -> WeightTable:
        return {self.name: whole_tensor(self.name, 1)}

    def load(self, rank: RankWeights) -> Tensor:
        return rank.tensors[self.name]


class LoadedNorm:
    def __init__(self, spec: RmsNorm, rank: RankWeights) -> None:
        self._norm, self._ops = rank.norm(spec.module, spec.eps), rank.ops

    def __call__(self, x: Tensor) -> Normed:
        return Normed(x, self._norm)

    def add_onto(self, x: Tensor, terms: Sequence[Term], scalar: Tensor | None) -> Tensor:
        """`(x + norm(sum of terms)) * scalar`, in place."""
        return self._ops.add_normalized(x, terms, self._norm, scalar)
