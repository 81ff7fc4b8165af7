"""A worker's view of the adapter slots, and of which running request has which."""

import numpy as np
import torch
from torch import Tensor

from attention.interface import AttentionBatch
from contracts.steps import NO_ADAPTER, NewRequest
from execution.rank_setup import RankSetup
from gpu_ops.lora import Lora, LoraBatch


class RankAdapters:
    def __init__(self, setup: RankSetup, adapter_slots: Tensor, max_rows: int) -> None:
        device = adapter_slots.device
        self.batch = LoraBatch(len(adapter_slots), max_rows, device)
        self._of_requests = np.full(setup.settings.max_num_seqs, NO_ADAPTER, np.int32)
        self.loras: dict[str, Lora] = {}  # by the name of the matrix
        for name, matrix in setup.slot_layout.items():
            a, b = matrix.views(adapter_slots)
            numbers = np.repeat(np.arange(len(matrix.widths), dtype=np.int32), matrix.widths)
            projection_of = torch.from_numpy(numbers).to(device)
            self.loras[name] = Lora(a, b, matrix.widths, projection_of, self.batch)

    def prepare(self, new_requests: list[NewRequest], batch: AttentionBatch) -> None:
        """It holds for all the steps of a run."""
        for new_request in new_requests:
            self._of_requests[new_request.slot] = new_request.adapter_slot
        self.batch.prepare(self._of_requests[batch.slots], batch.counts, batch.rows)
