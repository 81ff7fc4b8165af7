"""What the layers of a cache group share in each step, as they share their block tables."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attention.both_ways import BothWays
from attention.interface import AttentionBackend, AttentionBatch, StepKind
from gpu_ops.recurrence.step import RECORD, START, RecurrentStep, build_worklist, tile_tokens
from gpu_ops.transfer import upload_into


@dataclass(frozen=True)
class MadeUpChunk:
    """`count` tokens from position `start` on, of a request with a prompt of `prompt_length`."""

    start: int
    count: int
    prompt_length: int = 0


@dataclass(frozen=True)
class GroupSetup:
    """What stays the same from step to step, for any kind of layer."""

    block_size: int
    dtype: torch.dtype
    device: torch.device
    max_pieces: int  # the most chunks in a step, padding included
    max_tokens: int
    table_width: int


class MixerGroup(ABC):
    """It holds what is worked out once a step for all those layers.

    A mixer that uses no attention backend subclasses this directly. A step of decodes alone may be
    replayed by a mixed step's graph, so `prepare` must refill what either kind of graph reads.
    """

    graphs: tuple[StepKind, ...] = ("decode", "mixed")  # the kinds of step that a graph can hold
    warm_up_rows: tuple[int, ...] = ()  # step sizes at which it turns to other kernels

    @abstractmethod
    def prepare(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        """Called once a step, outside any graph. `prompt_lengths` has an entry for each slot."""

    def advance(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        """Called in place of `prepare` for the later steps of a run."""
        self.prepare(batch, prompt_lengths)

    def warm_up_chunks(self, context: int, step_tokens: int) -> list[MadeUpChunk]:
        """Steps that reach kernels which no step at the start of a context does."""
        return []

    def graph_starts(self, context: int, rows: int) -> list[int]:
        """Positions, besides 0, at which a decode of this many rows needs a graph of its own."""
        return []


class AttentionGroup(MixerGroup):
    """The group of layers that use an attention backend. A mixer may subclass it."""

    def __init__(
        self,
        backend: AttentionBackend,
        window: int,
        frequencies: np.ndarray,
        magnitudes: np.ndarray,
    ) -> None:
        self.backend, self._window = backend, window
        self.both_ways: list[BothWays] = []  # the step's images, if they attend so in these layers
        self.graphs, self.warm_up_rows = backend.graphs, backend.warm_up_rows
        # Groups with equal keys have equal rotations, which a step then computes only once.
        self.rope_key = type(self), frequencies.tobytes(), magnitudes.tobytes()
        device = backend.setup.device
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=device)
        self._magnitudes = torch.tensor(magnitudes, dtype=torch.float32, device=device)

    def prepare(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        self.backend.prepare(batch)

    def advance(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        self.backend.advance(batch)

    @property
    def graph_kind(self) -> str:
        """Which graph can replay the prepared step."""
        return self.backend.step_kind

    def rotations(self, positions: Tensor) -> Tensor:
        """RoPE's turn of each pair of each token: [tokens, head size / 2, (cos, sin)].

        `positions` has one for each token, or with multimodal RoPE, for each of its pairs.
        """
        angles = positions.view(len(positions), -1) * self._frequencies
        return torch.view_as_real(torch.polar(self._magnitudes, angles))

    def attend(
        self, index: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        """For the group's `index`th layer. Returns [rows, heads, value size]."""
        if sinks is not None:
            return self.backend.attend_with_sinks(queries, keys, values, self._window, sinks)
        attended = self.backend.attend(queries, keys, values, self._window)
        for image in self.both_ways:
            image.attend(queries, keys, values, attended)
        return attended


class RecurrentGroup(MixerGroup):
    """The group of recurrent layers. Their kernels read the step's chunks from a work list."""

    step: RecurrentStep

    def __init__(self, setup: GroupSetup, graphs_prompts: bool) -> None:
        self.graphs = ("decode", "mixed") if graphs_prompts else ("decode",)
        self._tile = tile_tokens(setup.dtype)
        # A chunk has a record, and at most one tile that isn't full.
        records = 1 + 2 * setup.max_pieces + setup.max_tokens // self._tile
        self._work = torch.zeros(records, RECORD, dtype=torch.int32, device=setup.device)

    def prepare(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        chunks, decodes = (batch.slots, batch.starts, batch.counts), batch.decodes
        upload_into(self._work, build_worklist(*chunks, decodes, self._tile))
        self.step = RecurrentStep(
            decodes, batch.counts[decodes:].tolist(), self._work, batch.tables
        )

    def advance(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        self._work[1 : 1 + batch.decodes, START].add_(1)


def attention_groups(groups: Mapping[int, MixerGroup]) -> dict[int, AttentionGroup]:
    """Those of a rank's cache groups that have a backend and rotations."""
    return {number: each for number, each in groups.items() if isinstance(each, AttentionGroup)}
