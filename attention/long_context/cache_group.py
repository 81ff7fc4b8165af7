"""Dual Chunk Attention's part in each step."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from attention.cache_group import AttentionGroup, MadeUpChunk
from attention.interface import AttentionBackend, AttentionBatch
from attention.long_context.layer import LongContext
from attention.long_context.sizes import GRAPH_ROWS
from attention.long_context.torch_parts import TorchParts
from contracts.dual_chunk_config import DualChunk
from contracts.hardware import Device
from gpu_ops.transfer import upload_into

_LONGEST_PROMPT = 2**30


class DualChunkGroup(AttentionGroup):
    """Positions start again with each chunk, and rows past the first get their own kernels."""

    def __init__(
        self,
        backend: AttentionBackend,
        frequencies: np.ndarray,
        magnitudes: np.ndarray,
        config: DualChunk,
        layers: range,
        heads: range,
        device: Device,
    ) -> None:
        super().__init__(backend, 0, frequencies, magnitudes)
        setup = backend.setup
        self._config, self._layers, self._has_triton = config, layers, device.ampere_or_later
        parts = _triton_parts() if self._has_triton else TorchParts
        self.long_context = LongContext(
            config, setup, parts(setup, config.chunk), self._frequencies, heads
        )
        # What each token's query and key are multiplied by, at an address that a graph knows.
        self._sharpness = torch.ones(setup.max_tokens, device=setup.device)

    def prepare(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        own_lengths = prompt_lengths[batch.slots]
        if trained := self._config.trained:
            lengths = np.maximum(np.repeat(own_lengths, batch.counts), batch.positions + 1)
            sharpness = np.maximum(1, 1 + 0.1 * np.log(lengths / trained))
            upload_into(self._sharpness, sharpness.astype(np.float32))
        self._kind = batch.kind
        self.backend.prepare(self.long_context.prepare(batch, own_lengths))

    def advance(self, batch: AttentionBatch, prompt_lengths: np.ndarray) -> None:
        self.prepare(batch, prompt_lengths)  # A row may have crossed into another chunk.

    @property
    def graph_kind(self) -> str:
        if self.long_context.has_far_rows:
            return f"far {self._kind} beside {self.backend.step_kind}"
        return self.backend.step_kind

    def rotations(self, positions: Tensor) -> Tensor:
        rotations = super().rotations(positions % self._config.chunk)
        return rotations * self._sharpness[: len(positions), None, None]

    def attend(
        self, index: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
    ) -> Tensor:
        assert sinks is None, "start-up refuses Dual Chunk Attention with sinks"
        long_context = self.long_context
        if not long_context.has_far_rows:
            return super().attend(index, queries, keys, values)
        if long_context.has_near_rows:
            out = super().attend(index, queries, keys, values).contiguous()
        else:
            out = queries.new_empty(queries.shape)
        long_context.attend(self._layers[index], queries, keys, values, out)
        return out

    def warm_up_chunks(self, context: int, step_tokens: int) -> list[MadeUpChunk]:
        """A far decode and a far prefill, each in a short prompt and in one that is sparse."""
        count = min(128, step_tokens, context)
        start = min(self._config.chunk, context - count)
        chunks = [(start + count - 1, 1), (start, count)]
        return [MadeUpChunk(*chunk, n) for chunk, n in product(chunks, (0, _LONGEST_PROMPT))]

    def graph_starts(self, context: int, rows: int) -> list[int]:
        chunk = self._config.chunk
        return [chunk] if self._has_triton and context > chunk and rows <= GRAPH_ROWS else []


def _triton_parts() -> type[TorchParts]:
    from attention.long_context.triton_parts import TritonParts

    return TritonParts
