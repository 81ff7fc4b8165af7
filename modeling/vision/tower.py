"""What every family's vision tower provides. The modules and processors are transformers' own."""

from __future__ import annotations

import copy
import hashlib
import pkgutil
import zlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from contracts.images import Image, Pixels
from contracts.shard import Shard
from modeling.checkpoint.slices import Slice, Weight, WeightTable
from modeling.layers.interface import Part

if TYPE_CHECKING:
    from torch import Tensor

Grid = tuple[int, int]  # rows and columns of tokens
Spell = Callable[[int], str]  # a token's text, from its id
# The workers rescale and normalize, so that what they are sent is a quarter of the size.
AS_BYTES = {"do_rescale": False, "do_normalize": False}


class Processed(NamedTuple):
    """A picture, ready for any place in a prompt."""

    text: str  # It replaces the placeholder, and has a run of image tokens for each of the images.
    images: list[Image]


@dataclass(frozen=True)
class Tower(Part):
    """The tower, and what joins it to the text model. The first rank holds all of it."""

    config: dict[str, Any]  # the whole checkpoint's, with transformers' defaults
    processor_config: dict[str, Any]
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by the tensors' plain names
    most_tokens: int = 0  # that one pass makes

    # The kind that needs only Pillow. It is named with its module under `transformers.models`,
    # since the package's own export of some asks for torchvision all the same.
    processor_class: ClassVar[str]
    processor_options: ClassVar[tuple[str, ...]] = ()  # those that mm_processor_kwargs may have

    def weights(self, shard: Shard) -> WeightTable:
        if shard.rank != 0:
            return {}
        return {
            name: Weight([Slice(name, shape, range(shape[0]))], quantizable=False)
            for name, shape in self.shapes.items()
        }

    @property
    def prefixes(self) -> tuple[str, ...]:
        """The starts of its tensors' names, such as `model.visual.`."""
        return tuple({"model.{1}.".format(*name.split(".")) for name in self.shapes})

    def processor(self) -> Any:
        processor_class = pkgutil.resolve_name(f"transformers.models.{self.processor_class}")
        return processor_class(**copy.deepcopy(self.processor_config))

    @property
    def image_token(self) -> int:
        return self.config["image_token_id"]

    def attends_both_ways(self, window: int) -> bool:
        """Whether an image's tokens see its later ones in a layer with this window (0 is none)."""
        return False

    @property
    def has_both_ways(self) -> bool:
        return self.attends_both_ways(window=0) or self.attends_both_ways(window=1)

    @property
    def rope_axes(self) -> np.ndarray | None:
        """With multimodal RoPE, what turns each pair of a head: time (0), row (1) or column (2)."""
        return None

    @property
    def tokens_of_equal_attention(self) -> int | None:
        """The size of image at which attention is half the work. None if sizes vary little."""
        return None

    @abstractmethod
    def placeholder(self, spell: Spell) -> str:
        """What the chat template writes for a picture."""

    @abstractmethod
    def process(self, processor: Any, picture: Any, spell: Spell) -> Processed:
        """`picture` is one of Pillow's, in RGB."""

    @abstractmethod
    def largest_image(self, processor: Any) -> int:
        """The most tokens that the processor leaves in one image."""

    @abstractmethod
    def pixel_shape(self, tokens: int) -> tuple[Grid, tuple[int, ...]]:
        """The grid and the shape of the pixels of some image with about so many tokens."""

    @abstractmethod
    def modules(self, config: Any) -> dict[str, Any]:
        """By their names under `model` in transformers. `config` is transformers' too."""

    @abstractmethod
    def embed(self, modules: Any, pixels: Tensor, grid: Grid) -> Tensor:
        """[tokens, the text model's hidden size], from normalized pixels in float32."""

    def image(self, pixels: np.ndarray, grid: Grid) -> Image:
        """At the start of a prompt."""
        data = pixels.astype(np.uint8).tobytes()
        digest = hashlib.sha256(repr(grid).encode() + data).digest()
        shift = 0 if self.rope_axes is None else max(grid) - grid[0] * grid[1]
        compressed = Pixels(pixels.shape, zlib.compress(data, level=1))
        return Image(0, grid, compressed, digest, self.has_both_ways, shift)
