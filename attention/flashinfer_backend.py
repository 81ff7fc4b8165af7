"""FlashInfer's paged kernels, which read FP8 themselves.

Decode and prefill both use its "fa2" module: one compilation of about a minute, on any GPU from
Turing on. Its Hopper prefill would take three minutes more.
"""

import functools
from typing import Any

import flashinfer
import numpy as np
import torch
from torch import Tensor

from attention.choice import FLASHINFER_WORKSPACE_BYTES
from attention.gathering import running_total
from attention.interface import AttentionBackend, AttentionBatch, AttentionSetup
from contracts.arithmetic import ceil_div


class FlashInferAttention(AttentionBackend):
    graphs = ("decode",)

    def __init__(self, setup: AttentionSetup) -> None:
        super().__init__(setup)
        device = setup.device
        self._workspace = _workspace(device)
        sizes = setup.max_pieces + 1, setup.max_pieces * setup.table_width, setup.max_pieces
        self._buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
        # A wrapper holds one plan. One for decodes has a fixed batch size, as its graph has.
        self._wrappers: dict[tuple[int | None, int], Any] = {}
        self._plans_uploaded = torch.cuda.Event()

    def prepare(self, batch: AttentionBatch) -> None:
        super().prepare(batch)
        setup, padded = self.setup, batch.padded()
        blocks = ceil_div(padded.lengths, setup.block_size)
        width = blocks.max()
        indices = batch.host_tables[padded.slots, :width][np.arange(width) < blocks[:, None]]
        last_block = padded.lengths - (blocks - 1) * setup.block_size
        pages = [_pinned(part) for part in (running_total(blocks), indices, last_block)]
        shape = setup.heads, setup.kv_heads, setup.head_size, setup.block_size
        types = {"q_data_type": setup.dtype, "kv_data_type": setup.kv_dtype}
        # A plan is copied from the wrapper's one pinned buffer, which the last step may still need.
        self._plans_uploaded.synchronize()
        self._decodes = batch.rows if batch.kind == "decode" and batch.graphed else None
        for window in setup.windows:
            wrapper, options = self._wrapper(window), types | {"window_left": window - 1}
            if self._decodes:
                wrapper.plan(*pages, *shape, **options)
            else:
                query_starts = _pinned(running_total(padded.counts))
                wrapper.plan(query_starts, *pages, *shape, causal=True, **options)
        self._plans_uploaded.record()

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        return self._wrapper(window).run(queries, (keys, values))

    def _wrapper(self, window: int) -> Any:
        rows = self._decodes
        if (rows, window) not in self._wrappers:
            self._wrappers[rows, window] = self._new_wrapper(rows)
        return self._wrappers[rows, window]

    def _new_wrapper(self, rows: int | None) -> Any:
        if rows is None:
            return flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace, backend="fa2")
        block_starts, indices, last_block = self._buffers
        return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=block_starts[: rows + 1],
            paged_kv_indices_buffer=indices,
            paged_kv_last_page_len_buffer=last_block[:rows],
            backend="fa2",
        )


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """It holds nothing between two calls, so all cache groups share it."""
    return torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _pinned(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)).pin_memory()
