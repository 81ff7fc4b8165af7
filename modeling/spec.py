"""A model as a list of layers. It holds no tensors, so planning needs neither torch nor weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from contracts.cache_kinds import CacheKind
from contracts.shard import Shard
from contracts.weight_schemes import Quantization
from modeling.layers.embedding import Embedding, OutputHead
from modeling.layers.interface import FeedForward, Mixer, Part
from modeling.layers.norm import LayerScalar, RmsNorm
from modeling.vision.tower import Tower

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.drafters.spec import DrafterSpec
    from modeling.layers.interface import ForwardBatch, LoadedLayer


@dataclass(frozen=True)
class Layer:
    mixer: Mixer
    feed_forward: FeedForward
    norms: Mapping[str, RmsNorm]  # by the names that the family's forward pass uses
    beside: FeedForward | None = None  # a second feed-forward part, such as Gemma 4's experts
    scalar: LayerScalar | None = None

    @property
    def feed_forwards(self) -> list[FeedForward]:
        return [self.feed_forward, self.beside] if self.beside else [self.feed_forward]

    @property
    def parts(self) -> list[Part]:
        parts = [*self.norms.values(), self.mixer, *self.feed_forwards]
        return [*parts, self.scalar] if self.scalar else parts


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    head: OutputHead
    # One layer's forward pass, from the family's file.
    forward: Callable[[LoadedLayer, Tensor, ForwardBatch], Tensor]
    context: int
    checkpoint_dtype: str
    overflows_float16: bool = False  # Its activations pass 65,504.
    # The starts of the names of tensors that the checkpoint may hold, but serving doesn't need.
    skipped_tensors: tuple[str, ...] = ()
    tower: Tower | None = None  # None if it takes no images
    why_text_only: str = ""  # if its checkpoint has a tower that isn't loaded
    quantization: Quantization | None = None
    commit: str | None = None  # on the hub, which every load then reads; None for a local folder
    drafter: DrafterSpec | None = None  # for speculative decoding, if that needs weights

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    @property
    def hidden_size(self) -> int:
        return self.embedding.hidden_size

    @property
    def cache_kinds(self) -> list[CacheKind]:
        return [layer.mixer.cache for layer in self.layers]

    def layers_of(self, shard: Shard) -> list[Layer]:
        return [self.layers[index] for index in shard.layers]

    def parts_of(self, shard: Shard) -> list[Part]:
        """The parts on the shard's pipeline stage, in the order in which they run."""
        parts: list[Part] = [self.embedding] if shard.first_stage else []
        if self.tower and shard.first_stage:
            parts.append(self.tower)
        for layer in self.layers_of(shard):
            parts += layer.parts
        if shard.last_stage:
            parts += [self.final_norm, self.head]
        return parts

    def cache_key(self, prompt_length: int) -> bytes:
        """What, besides its tokens, the KV of a prompt of this length depends on."""
        return self.layers[0].mixer.cache_key(prompt_length)

    def prefills_sparsely(self, prompt_length: int) -> bool:
        return self.layers[0].mixer.prefills_sparsely(prompt_length)
