"""vLLM's fork of FlashAttention: version 3 on Hopper, and 2 elsewhere."""

import importlib
import importlib.util

import torch
from torch import Tensor

from attention.interface import AttentionSetup
from attention.varlen import Lengths, VarlenAttention


class VllmFlashAttention(VarlenAttention):
    def __init__(self, setup: AttentionSetup) -> None:
        super().__init__(setup, page_multiple=16)
        package = "vllm.vllm_flash_attn" if importlib.util.find_spec("vllm") else "vllm_flash_attn"
        self._varlen = importlib.import_module(package).flash_attn_varlen_func
        self._version = 3 if torch.cuda.get_device_capability(setup.device)[0] == 9 else 2

    def call(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, window: int) -> Tensor:
        return self._varlen(
            q,
            k,
            v,
            cu_seqlens_q=lengths.query_starts,
            max_seqlen_q=lengths.longest_query,
            max_seqlen_k=lengths.longest_keys,
            cu_seqlens_k=lengths.key_starts if lengths.tables is None else None,
            seqused_k=lengths.key_counts,
            block_table=lengths.tables,
            causal=True,
            window_size=(window - 1, 0) if window else (-1, -1),
            fa_version=self._version,
        )
