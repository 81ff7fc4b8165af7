"""Attention for an image's tokens where they see its later ones too, as in Gemma.

Backends are causal. The image's rows are few, so they are computed again here, whatever the
backend, and replace its own.
"""

from contextlib import AbstractContextManager

import numpy as np
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from attention.gathering import gather
from attention.interface import AttentionSetup
from gpu_ops.transfer import upload


def without_cudnn() -> AbstractContextManager[None]:
    """torch prefers its attention on some GPUs, but it compiles a kernel for each new length."""
    kernels = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
    return sdpa_kernel(list(kernels))


class BothWays:
    """For a step's `rows`, whose `positions` in their request reach to their image's end."""

    def __init__(
        self, rows: slice, positions: range, table: np.ndarray, window: int, setup: AttentionSetup
    ) -> None:
        self._rows = rows
        seen = np.arange(max(0, positions.start - window + 1) if window else 0, positions.stop)
        size = setup.block_size
        blocks = table[seen // size].astype(np.int64)
        self._slot_mapping = upload(blocks * size + seen % size, setup.device)
        self._mask = None
        if window:  # It limits only how far back a token sees.
            self._mask = upload(seen > np.array(positions)[:, None] - window, setup.device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        # KV heads become the batch, and a stride of 0 repeats each over its group without a copy.
        q, out = (
            x[self._rows].unflatten(1, (keys.shape[2], -1)).permute(1, 2, 0, 3)
            for x in (queries, out)
        )
        k, v = (gather(pool, self._slot_mapping, q.dtype) for pool in (keys, values))
        k, v = (x.transpose(0, 1)[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
        with without_cudnn():
            out.copy_(scaled_dot_product_attention(q, k, v, self._mask))
