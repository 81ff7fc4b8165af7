"""xFormers' CUTLASS kernel, which serves Volta and Turing. It has no paging."""

from typing import Any

from torch import Tensor
from xformers.ops import fmha

from attention.gathering import GatheringAttention, Run
from attention.interface import AttentionBatch


class XFormersAttention(GatheringAttention):
    def prepare(self, batch: AttentionBatch) -> None:
        super().prepare(batch)
        self._masks: dict[tuple[Run, int], Any] = {}
        for run in self.runs:
            mask = fmha.BlockDiagonalMask.from_seqlens(
                run.counts, run.lengths, device=self.setup.device
            )
            for window in self.setup.windows:
                self._masks[run, window] = (
                    mask.make_local_attention_from_bottomright(window)
                    if window
                    else mask.make_causal_from_bottomright()
                )

    def attend_run(self, q: Tensor, k: Tensor, v: Tensor, run: Run, window: int) -> Tensor:
        # [1, tokens, KV heads, heads of a group, head size]
        grouped = q.unflatten(1, (self.setup.kv_heads, -1))[None]
        k, v = (x[None, :, :, None].expand(-1, -1, -1, grouped.shape[3], -1) for x in (k, v))
        mask = self._masks[run, window]
        out = fmha.memory_efficient_attention_forward(grouped, k, v, mask, op=fmha.cutlass.FwOp)
        return out.reshape(q.shape)
