"""What every part of a layer provides.

A part is a frozen record of sizes and tensor names. From it, without torch, come the memory plan
and the slices that a rank loads. In a worker, `load` joins it to its tensors, and the result is
what a family's forward pass calls.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from attention.description import AttentionDescription
from contracts.cache_kinds import CacheKind
from contracts.hardware import Device
from contracts.shard import Shard
from modeling.checkpoint.slices import WeightTable

if TYPE_CHECKING:
    from torch import Tensor

    from attention.cache_group import AttentionGroup, GroupSetup, MixerGroup
    from attention.interface import AttentionBackend
    from gpu_ops.torch_ops import Norm
    from kv.layout import LayerPlace
    from modeling.layers.norm import LoadedNorm
    from modeling.layers.rank_weights import RankWeights
    from modeling.layers.residual import Branch


# What a mixer caches of one tensor for each token: its heads, and their size.
TokenShape = tuple[int, int]


class Normed(NamedTuple):
    """`norm(x)`, not yet computed: the product that reads it applies the norm in its own kernel."""

    x: Tensor
    norm: Norm


class ForwardBatch(NamedTuple):
    """What mixers need to know about a step's tokens. The dicts have a key for each cache group."""

    pages: Tensor  # [pages in a block, blocks, block size, elements for each token]
    slot_mappings: dict[int, Tensor]  # Each token's KV goes to block * block size + offset.
    rotations: dict[int, Tensor]  # [tokens, head size / 2, (cos, sin)]
    # In the last layer, the rows whose logits are wanted. The others only leave their KV.
    kept_rows: Tensor | None = None

    def cached(self, place: LayerPlace, shapes: Sequence[TokenShape]) -> list[Tensor]:
        """A layer's tensors in the pool, each as [blocks, block size, heads, size].

        One that is narrower than a page has gaps between its tokens.
        """
        views, start = [], 0
        for index, (heads, size) in enumerate(shapes):
            # Tensors that share one page lie side by side.
            page, start = (0, start) if len(place.pages) == 1 else (index, 0)
            columns = self.pages[place.pages[page], :, :, start : start + heads * size]
            views.append(columns.unflatten(2, (heads, size)))
            start += heads * size
        return views


class Part(ABC):
    @abstractmethod
    def weights(self, shard: Shard) -> WeightTable:
        """This rank's tensors, as slices of the checkpoint's. It refuses an impossible shard."""


class Mixer(Part):
    """The part of a layer that mixes tokens, and so keeps a cache."""

    module: str  # in the checkpoint, such as model.layers.0.self_attn

    @property
    @abstractmethod
    def cache(self) -> CacheKind: ...

    @abstractmethod
    def heads(self, shard: Shard) -> range: ...

    @abstractmethod
    def kv_heads(self, shard: Shard) -> range: ...

    @abstractmethod
    def token_shapes(self, shard: Shard) -> tuple[TokenShape, ...]:
        """The tensors that it caches for each token, such as K and V."""

    @property
    def key_gain(self) -> float:
        """How many times as large as the model's own keys those in the cache are."""
        return 1.0

    def state_words(self, shard: Shard) -> int:
        """The float32 words of a request's recurrent state, if its kind of cache is a state."""
        return 0

    def attention(self, shard: Shard) -> AttentionDescription | None:
        """What it asks of an attention backend, or None if it uses none."""
        return None

    def attention_group(
        self, backend: AttentionBackend, shard: Shard, device: Device
    ) -> AttentionGroup:
        """What this layer will share, in each step, with the others of its cache group."""
        raise NotImplementedError

    def recurrent_group(self, setup: GroupSetup, shard: Shard, device: Device) -> MixerGroup:
        """The same, for a layer whose `attention` is None."""
        raise NotImplementedError

    @abstractmethod
    def load(
        self, rank: RankWeights, group: Any, place: LayerPlace, next_weight: str
    ) -> Callable[[Normed, ForwardBatch], Branch]:
        """`group` is of the class that this mixer makes.

        `next_weight` is the matrix that is read after this part's, which may be prefetched.
        """

    def workspace_bytes(self, shard: Shard, step_tokens: int, context: int) -> int:
        """Memory that only rare steps need, so that the start-up's measurement misses it."""
        return 0

    def cache_key(self, prompt_length: int) -> bytes:
        return b""

    def prefills_sparsely(self, prompt_length: int) -> bool:
        return False


class FeedForward(Part):
    @property
    @abstractmethod
    def first_weight(self) -> str:
        """The name of the matrix that it reads first."""

    @abstractmethod
    def activation_size(self, shard: Shard) -> int:
        """The most elements that it holds at once for each token."""

    @abstractmethod
    def load(self, rank: RankWeights) -> LoadedFeedForward: ...


class LoadedFeedForward(ABC):
    fits_graphs = True  # whether a CUDA graph can hold it
    warm_up_rows: tuple[int, ...] = ()  # step sizes at which it turns to other kernels

    @abstractmethod
    def __call__(self, normed: Normed) -> Branch: ...


class LoadedLayer(NamedTuple):
    mixer: Callable[[Normed, ForwardBatch], Branch]
    feed_forward: LoadedFeedForward
    norms: Mapping[str, LoadedNorm]
    beside: LoadedFeedForward | None = None
    scalar: Tensor | None = None

    @property
    def feed_forwards(self) -> list[LoadedFeedForward]:
        return [self.feed_forward, self.beside] if self.beside else [self.feed_forward]
