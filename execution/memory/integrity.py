"""Checksums of weights and of full KV blocks, so that nobody guesses what a fault damaged."""

import numpy as np
import torch
from torch import Tensor

from contracts.hardware import CHECKSUM_BYTES
from execution.memory.regions import Region
from gpu_ops.torch_ops import TorchOps
from gpu_ops.transfer import upload
from kv.blocks import SCRATCH_BLOCK
from modeling.adapters.slot_layout import SLOTS_TENSOR


def weights_checksum(weights: Region, ops: TorchOps) -> int:
    """Any adapter slots come first, and are left out: they change, and have their own."""
    slots = weights.tensors.get(SLOTS_TENSOR)
    return checksum(weights.data if slots is None else weights.data[slots.nbytes :], ops)


def checksum(memory: Tensor, ops: TorchOps) -> int:
    chunks = memory.view(torch.int32).view(1, -1, CHECKSUM_BYTES // 4)
    numbers = torch.arange(chunks.shape[1], device=chunks.device)
    return int((ops.checksums(chunks, numbers)[:, 0] * (2 * numbers + 1)).sum())


class SealedPool:
    """A rank's KV pool, in which each block gets its checksums when it fills."""

    def __init__(self, tensors: dict[str, Tensor], ops: TorchOps) -> None:
        self.pages = tensors["pages"]
        self.draft_pages = tensors.get("draft_pages", self.pages[:0])  # These are never sealed.
        self._checksums = tensors["checksums"]
        self.words = self.pages.flatten(2).view(torch.int32)
        self._ops = ops

    def seal(self, blocks: np.ndarray) -> None:
        numbers = upload(blocks.astype(np.int64), self.pages.device)
        self._checksums[numbers] = self._ops.checksums(self.words, numbers)

    def copy_and_seal(self, pairs: Tensor) -> None:
        """Copy blocks within the pool, given as [pairs, (source, target)] on the device."""
        self._ops.copy_blocks(self.words, self._checksums, pairs)

    def clear_scratch(self) -> None:
        """Freed window pages read as the scratch block, in which a fault may have left NaN."""
        self.words[:, SCRATCH_BLOCK] = 0

    def intact(self, blocks: np.ndarray) -> bool:
        if not len(blocks):
            return True
        numbers = upload(blocks.astype(np.int64), self.pages.device)
        return torch.equal(self._checksums[numbers], self._ops.checksums(self.words, numbers))
