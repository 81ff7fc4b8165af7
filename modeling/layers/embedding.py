"""The embedding and the output head. Ranks split both by the vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from contracts.shard import Shard
from modeling.checkpoint.slices import Slice, Weight, WeightTable
from modeling.checkpoint.tied_head import EMBEDDING, HEAD
from modeling.layers.interface import Normed, Part
from modeling.parallel.splits import split_columns

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.layers.rank_weights import RankWeights


@dataclass(frozen=True)
class Embedding(Part):
    vocab_size: int
    hidden_size: int
    scale: float = 1.0

    def tokens(self, shard: Shard) -> range:
        return split_columns(self.vocab_size, shard.tp_size)[shard.tp_rank]

    def weights(self, shard: Shard) -> WeightTable:
        rows = Slice(EMBEDDING, (self.vocab_size, self.hidden_size), self.tokens(shard))
        return {"embedding": Weight([rows], quantizable=False)}

    def load(self, rank: RankWeights) -> Callable[[Tensor], Tensor]:
        table, first_token = rank.tensors["embedding"], self.tokens(rank.shard).start
        scale = table.new_tensor(self.scale).item()  # Gemma was trained with it rounded so.

        def embed(tokens: Tensor) -> Tensor:
            if rank.shard.tp_size == 1:
                x = table.index_select(0, tokens)
            else:
                # Each rank gives zeros for the tokens that it doesn't hold.
                rows = tokens - first_token
                clamped = rows.clamp(0, len(table) - 1)
                x = table.index_select(0, clamped) * (rows == clamped)[:, None]
                x = rank.collectives.sum(x)
            return x if scale == 1 else x * scale

        return embed


@dataclass(frozen=True)
class OutputHead(Part):
    vocab_size: int
    hidden_size: int
    tied: bool  # Its matrix is the embedding's.
    divisor: float = 1.0  # of the logits
    soft_cap: float | None = None  # The logits become cap * tanh(logits / cap).

    def weights(self, shard: Shard) -> WeightTable:
        embedding = Embedding(self.vocab_size, self.hidden_size)
        if self.tied:
            return embedding.weights(shard)
        rows = Slice(HEAD, (self.vocab_size, self.hidden_size), embedding.tokens(shard))
        return {"head": Weight([rows])}

    def load(self, rank: RankWeights) -> Callable[[Normed], Tensor]:
        linear = rank.linear("embedding" if self.tied else "head")
        widths = [len(tokens) for tokens in split_columns(self.vocab_size, rank.shard.tp_size)]

        def logits(normed: Normed) -> Tensor:
            own = rank.ops.project(normed.x, linear, normed.norm)
            if self.soft_cap is not None:
                rank.ops.soft_cap(own, self.soft_cap)
            joined = rank.collectives.join_columns(own, widths)
            return joined if self.divisor == 1 else joined.div_(self.divisor)

        return logits
