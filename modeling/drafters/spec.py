"""A drafter that has weights is a small model, and perhaps a joint that ties it to the target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from contracts.hardware import TensorShape
from contracts.settings import Settings
from contracts.shard import Shard
from modeling.checkpoint.slices import WeightTable
from modeling.checkpoint.wrappers import plain_name
from modeling.layers.interface import Part
from modeling.spec import ModelSpec
from modeling.weight_table import weight_table

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.checkpoint.reader import Checkpoint
    from modeling.decoder import Decoder
    from modeling.layers.rank_weights import RankWeights

# Its tensors lie with the target's, under names that start with this.
PREFIX = "drafter."


def own_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(PREFIX): t for name, t in tensors.items() if name.startswith(PREFIX)}


class Joint(Part):
    """It makes the drafter's input from a token, and a feature of the position before it."""

    # It reads the target's residual stream as that enters these layers. The number of the target's
    # layers stands for the stream after the last.
    target_layers: tuple[int, ...]

    @abstractmethod
    def load(self, rank: RankWeights, target: Decoder) -> LoadedJoint: ...

    def other_shapes(self) -> dict[str, TensorShape]:
        """Of tensors that aren't weights, which `fill_others` fills."""
        return {}

    def check_others(self, checkpoint: Checkpoint) -> None:
        return

    def fill_others(self, checkpoint: Checkpoint | None, tensors: dict[str, Tensor]) -> None:
        return


class LoadedJoint(ABC):
    @abstractmethod
    def features(self, states: Tensor) -> Tensor:
        """Of positions that the target has computed, from its states side by side."""

    @abstractmethod
    def next_features(self, hidden: Tensor) -> Tensor:
        """Of drafted positions, from the drafter's own output."""

    @abstractmethod
    def join(self, embeddings: Tensor, features: Tensor) -> Tensor: ...

    def write_logits(self, logits: Tensor, by_target_token: Tensor) -> None:
        by_target_token.copy_(logits)


@dataclass(frozen=True, kw_only=True)
class DrafterSpec(ModelSpec):
    source: Settings  # as if its checkpoint were the one to serve
    joint: Joint | None = None
    shares_vocabulary: bool = False  # It uses the target's embedding and head.
    may_borrow_embedding: bool = False  # If it has none, it takes a copy of the target's.
    plain_name: Callable[[str], str] = plain_name  # of a tensor, given its name in the checkpoint

    def parts_of(self, shard: Shard) -> list[Part]:
        parts = [part for layer in self.layers for part in layer.parts] + [self.final_norm]
        if self.joint:
            parts.append(self.joint)
        return parts if self.shares_vocabulary else [self.embedding, *parts, self.head]

    def rank_table(self, shard: Shard, of_target: WeightTable) -> WeightTable:
        """All the weights that it computes with."""
        own = weight_table(self, shard)
        return of_target | own if self.shares_vocabulary else own
