"""Stillup's own paged attention. Its kernels read a work list, so any step fits a CUDA graph."""

import torch
import triton
from torch import Tensor

from attention.choice import known_refusal
from attention.description import AttentionDescription
from attention.interface import AttentionBackend, AttentionBatch, AttentionSetup, StepKind
from attention.worklist import RECORD, Granularity, growth_per_step, most_partials, worklist_for
from gpu_ops.cuda.hopper import tiles as hopper_tiles
from gpu_ops.kernels.attention import paged as kernels
from gpu_ops.kernels.attention.merge import Partials, merge
from gpu_ops.kernels.attention.tilings import MANY_ROWS, Head, group_size, span_tiling, tile_tiling
from gpu_ops.kernels.chips import chip
from gpu_ops.transfer import upload, upload_into

_MAX_SPANS = 256  # The merge kernel reads this many partials in one round.
_MANY_KV_HEADS = 8
_HOPPER_SPANS_FROM = 512
_WAVES = 2


class TritonAttention(AttentionBackend):
    graphs = ("decode", "mixed")
    warm_up_rows = (MANY_ROWS,)

    _growth: Tensor | None

    @classmethod
    def refusal(cls, layer: AttentionDescription) -> str | None:
        return known_refusal("triton", layer)

    def __init__(self, setup: AttentionSetup) -> None:
        super().__init__(setup)
        self._chip, self._shares_prefixes = chip(setup.device), not any(setup.windows)
        self._head = Head(setup.value_size, setup.dtype.itemsize, setup.kv_dtype != setup.dtype)
        self._group = group_size(self._chip, self._head, setup.heads // setup.kv_heads)
        self._groups = setup.heads // self._group
        pool = setup.head_size, setup.value_size, setup.block_size, setup.kv_dtype
        self._hopper = hopper_tiles.form_for(setup.device, *pool)
        self._hopper_spans = bool(
            self._hopper
            and setup.value_size >= _HOPPER_SPANS_FROM
            and not any(setup.windows)
            and not setup.sinks
        )
        # Many KV heads fill the GPU with few cuts, so a merge kernel costs more than it saves.
        self._spans_merge = setup.kv_heads >= _MANY_KV_HEADS and not self._hopper_spans
        partials = most_partials(self.granularity(MANY_ROWS), setup.max_pieces)
        # An item leaves a partial or has a token to itself, and a token's other entries fill less
        # than a record.
        records = 1 + partials + 2 * setup.max_tokens
        self._work = torch.zeros(records * RECORD, dtype=torch.int32, device=setup.device)
        self._partials = Partials(
            values=torch.empty(partials, setup.heads, setup.value_size, device=setup.device),
            log_sums=torch.empty(partials, setup.heads, device=setup.device),
        )
        self._finished = self._work.new_zeros(setup.max_pieces, self._groups)

    def granularity(self, rows: int) -> Granularity:
        setup, processors = self.setup, self._chip.processors
        tile_rows = (self._hopper or tile_tiling(self._chip, self._head, self._group, rows)).rows
        spans, span_unit = _WAVES * processors, 64 if self._spans_merge else 32
        if self._hopper and self._hopper_spans:  # Each program fills a processor.
            spans, span_unit = processors, self._hopper.keys
        return Granularity(
            block_size=setup.block_size,
            tile_tokens=tile_rows // self._group,
            target_spans=min(spans // self._groups, _MAX_SPANS) or 1,
            target_tiles=processors // self._groups or 1,
            span_unit=span_unit,
            share_prefixes=self._shares_prefixes,
            spans_merge=self._spans_merge,
            window=setup.reach,
            one_wave=self._hopper_spans,
        )

    def prepare(self, batch: AttentionBatch) -> None:
        super().prepare(batch)
        self.grain = self.granularity(batch.rows)
        work = worklist_for(batch, self.grain)
        self._has_tiles = bool(work[1])
        upload_into(self._work, work)
        self._host_work, self._growth = work, None

    def advance(self, batch: AttentionBatch) -> None:
        self.batch, growth = batch, self._growth_per_step()
        self._work[: len(growth)].add_(growth)

    def skip_ahead(self, batch: AttentionBatch, counts: Tensor) -> AttentionBatch:
        growth = self._growth_per_step().view(-1, RECORD)[1:]
        spans = self._work[RECORD:][: growth.numel()].view_as(growth)
        spans.addcmul_(growth, counts[spans[:, :1]])  # A span's record starts with its row.
        return batch

    def _growth_per_step(self) -> Tensor:
        if self._growth is None:
            self._growth = upload(growth_per_step(self._host_work), self.setup.device)
        return self._growth

    @property
    def step_kind(self) -> StepKind:
        return "mixed" if self._has_tiles else "decode"

    def keep_to_batch_kinds(self) -> bool:
        self._shares_prefixes = False  # Only a shared prefix gives a step of decodes any tiles.
        return type(self).step_kind is TritonAttention.step_kind

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        return self._attend(queries, keys, values, kernels.Layer(self._group, window, None))

    def attend_with_sinks(
        self, queries: Tensor, keys: Tensor, values: Tensor, window: int, sinks: Tensor
    ) -> Tensor:
        return self._attend(queries, keys, values, kernels.Layer(self._group, window, sinks))

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, layer: kernels.Layer
    ) -> Tensor:
        out = queries.new_empty(len(queries), self.setup.heads, self.setup.value_size)
        operands = kernels.Operands(queries, keys, values, out, self.batch.tables, self._work)
        if self._has_tiles:
            self._attend_tiles(operands, layer)
        self._attend_spans(operands, layer)
        if not self._spans_merge:
            merge(self._partials, self._work, out, self.grain.target_spans)
        return out

    def _attend_tiles(self, operands: kernels.Operands, layer: kernels.Layer) -> None:
        rows = self.batch.rows
        programs = triton.cdiv(rows, self.grain.tile_tokens) + self.grain.target_tiles
        if self._hopper:
            hopper_tiles.attend(operands, self._partials, layer, programs)
        else:
            tiling = tile_tiling(self._chip, self._head, layer.group, rows)
            kernels.attend_tiles(operands, self._partials, layer, programs, tiling)

    def _attend_spans(self, operands: kernels.Operands, layer: kernels.Layer) -> None:
        rows, target = self.batch.rows, self.grain.target_spans
        decodes = min(rows, self.setup.max_pieces)
        if self._hopper_spans:  # Its programs go round until no span is left.
            programs = max(decodes, target)
            hopper_tiles.attend(operands, self._partials, layer, programs, spans=True)
        else:
            tiling = span_tiling(self._chip, self._head, layer.group, rows)
            finished = self._finished if self._spans_merge else None
            kernels.attend_spans(
                operands, self._partials, layer, decodes + target, tiling, finished
            )
