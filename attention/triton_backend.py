"""Stillup's own paged attention. Its kernels read a work list, so any step fits a CUDA graph."""

import torch
import triton
from torch import Tensor

from attention.interface import AttentionBackend, AttentionBatch, AttentionSetup, StepKind
from attention.worklist import MAX_PREFIX_CUTS, RECORD, Granularity, build_worklist
from gpu_ops.kernels import attention as kernels
from gpu_ops.kernels.attention import Tiling
from gpu_ops.kernels.launch import chip
from gpu_ops.transfer import upload_into


class TritonAttention(AttentionBackend):
    graphs = ("decode", "mixed")

    def __init__(self, setup: AttentionSetup) -> None:
        super().__init__(setup)
        group = setup.heads // setup.kv_heads
        self.tile_tiling, self.span_tiling = self.tilings()
        processors = chip(setup.device).processors
        self.grain = Granularity(
            block_size=setup.block_size,
            tile_tokens=self.tile_tiling.rows // group,
            target_spans=triton.cdiv(4 * processors, setup.kv_heads),
            target_tiles=triton.cdiv(processors, setup.kv_heads),
            min_span=128,
            share_prefixes=not setup.windowed,
        )
        partials = setup.max_pieces * (1 + MAX_PREFIX_CUTS) + self.grain.target_spans
        records = 1 + 2 * partials + setup.max_tokens
        self._work = torch.zeros(records * RECORD, dtype=torch.int32, device=setup.device)
        self._scratch = kernels.Scratch(
            partials=torch.empty(partials, setup.heads, setup.head_size, device=setup.device),
            log_sums=torch.empty(partials, setup.heads, device=setup.device),
            finished=self._work.new_zeros(setup.max_pieces, setup.kv_heads),
        )

    def tilings(self) -> tuple[Tiling, Tiling]:
        """For tiles and for spans: the largest that the GPU's shared memory holds."""
        setup = self.setup
        group = max(16, triton.next_power_of_2(setup.heads // setup.kv_heads))
        if setup.dtype.itemsize * setup.head_size > 256:
            return Tiling(max(32, group), 32, 4, 1), Tiling(group, 32, 4, 1)
        if chip(setup.device).shared_bytes >= 160 * 1024:
            return Tiling(128, 64, 8, 3), Tiling(group, 64, 4, 3)
        return Tiling(max(64, group), 64, 4, 2), Tiling(group, 32, 4, 3)

    def prepare(self, batch: AttentionBatch) -> None:
        super().prepare(batch)
        work = build_worklist(batch, self.grain)
        self._has_tiles = bool(work[1])
        upload_into(self._work, work)

    @property
    def step_kind(self) -> StepKind:
        return "mixed" if self._has_tiles else "decode"

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        out = queries.new_empty(queries.shape)
        operands = kernels.Operands(queries, keys, values, out, self.batch.tables, self._work)
        rows, grain = len(queries), self.grain
        if self._has_tiles:
            programs = triton.cdiv(rows, grain.tile_tokens) + grain.target_tiles
            kernels.attend_tiles(operands, self._scratch, window, programs, self.tile_tiling)
        programs = min(rows, self.setup.max_pieces) + grain.target_spans
        kernels.attend_spans(operands, self._scratch, window, programs, self.span_tiling)
        return out
