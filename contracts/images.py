"""An image in a prompt, as it goes from the ingress to the workers."""

from dataclasses import dataclass
from typing import NamedTuple


class Pixels(NamedTuple):
    """An image processor's output before it is rescaled: bytes, with the colours on axis 1."""

    shape: tuple[int, ...]
    compressed: bytes  # by zlib, since an agent sends all of its screenshots again on every turn


@dataclass(frozen=True, slots=True)
class Image:
    """What one pass of the vision tower makes one run of a prompt's tokens from.

    A picture that its processor cuts into tiles is several of these.
    """

    start: int  # the position of its first token
    grid: tuple[int, int]  # its rows and columns of tokens
    pixels: Pixels
    digest: bytes  # of the pixels, for the prefix cache
    both_ways: bool = False  # Its tokens attend to its later ones too, so they share a step.
    # With multimodal RoPE it takes fewer positions than it has tokens, and this is the difference.
    # It is added to the RoPE position of every later token.
    rope_shift: int = 0

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def end(self) -> int:
        return self.start + self.tokens


class ImageChunk(NamedTuple):
    """A chunk of a plan that holds some or all of an image's tokens."""

    chunk: int
    image: Image
    # If not, the workers have its embeddings from an earlier chunk, and its pixels are left out.
    is_new: bool


class ImageCost(NamedTuple):
    """The vision tower's time for an image, measured at start-up."""

    fixed: float = 0.0
    per_token: float = 0.0
    per_pair: float = 0.0

    def seconds(self, tokens: int) -> float:
        return self.fixed + self.per_token * tokens + self.per_pair * tokens**2
