"""Upstream FlashAttention: version 4 where it is installed and suits the GPU, else version 2."""

import importlib

import torch
from torch import Tensor

from attention.choice import installed_libraries
from attention.interface import AttentionSetup
from attention.varlen import Lengths, VarlenAttention


class FlashAttention(VarlenAttention):
    def __init__(self, setup: AttentionSetup) -> None:
        self._fourth = (
            "flash-attn-4" in installed_libraries()
            and torch.cuda.get_device_capability(setup.device)[0] >= 9
        )
        if self._fourth:
            super().__init__(setup, page_multiple=1, head_multiple=16)
        else:
            super().__init__(setup, page_multiple=256)
        package = "flash_attn.cute" if self._fourth else "flash_attn"
        self._varlen = importlib.import_module(package).flash_attn_varlen_func

    def call(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, window: int) -> Tensor:
        common = {
            "cu_seqlens_q": lengths.query_starts,
            "max_seqlen_q": lengths.longest_query,
            "max_seqlen_k": lengths.longest_keys,
            "causal": True,
        }
        if self._fourth:
            out, _ = self._varlen(
                q,
                k,
                v,
                cu_seqlens_k=lengths.key_starts if lengths.tables is None else None,
                seqused_k=lengths.key_counts,
                page_table=lengths.tables,
                window_size=(window - 1, 0) if window else (None, None),
                **common,
            )
            return out
        return self._varlen(
            q,
            k,
            v,
            cu_seqlens_k=lengths.key_starts,
            block_table=lengths.tables,
            window_size=(window - 1, 0) if window else (-1, -1),
            **common,
        )
