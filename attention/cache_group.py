"""The attention of the layers that share a cache group, and so a block table for each request."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attention.interface import AttentionBackend, AttentionBatch


@dataclass(frozen=True)
class MadeUpChunk:
    """`count` tokens from position `start` on, of a request with a prompt of `prompt_length`."""

    start: int
    count: int
    prompt_length: int = 0


class AttentionGroup:
    """It holds what is worked out once a step for all those layers. A mixer may subclass it."""

    def __init__(
        self,
        backend: AttentionBackend,
        window: int,
        frequencies: np.ndarray,
        magnitudes: np.ndarray,
    ) -> None:
        self.backend, self._window = backend, window
        device = backend.setup.device
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=device)
        self._magnitudes = torch.tensor(magnitudes, dtype=torch.float32, device=device)

    def prepare(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        """Called once a step, outside any graph. `prompt_lengths` has an entry for each slot."""
        self.backend.prepare(batch)

    def advance(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        """Called in place of `prepare` for the later steps of a run."""
        self.backend.advance(batch)

    @property
    def graph_kind(self) -> str:
        """Which graph can replay the prepared step."""
        return self.backend.step_kind

    def rotations(self, positions: Tensor) -> Tensor:
        """RoPE's turn of each pair of each token: [tokens, head size / 2, (cos, sin)]."""
        angles = positions[:, None] * self._frequencies
        return torch.view_as_real(torch.polar(self._magnitudes, angles))

    def attend(self, index: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """For the group's `index`th layer."""
        return self.backend.attend(queries, keys, values, self._window)

    def warm_up_chunks(self, context: int, step_tokens: int) -> list[MadeUpChunk]:
        """Steps that reach kernels which no step at the start of a context does."""
        return []

    def graph_starts(self, context: int, rows: int) -> list[int]:
        """Positions, besides 0, at which a decode of this many rows needs a graph of its own."""
        return []
