"""What the FlashAttention libraries share: one call for chunks of any length, paged or not."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attention.gathering import GatheringAttention, Run, running_total
from attention.interface import AttentionBackend, AttentionBatch, AttentionSetup
from gpu_ops.transfer import upload, upload_into


@dataclass(frozen=True)
class Lengths:
    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_keys: int
    # Only for paged keys.
    key_counts: Tensor | None = None
    tables: Tensor | None = None


class VarlenAttention(GatheringAttention):
    """Reads the pool in place where the library can, and gathers otherwise."""

    def __init__(self, setup: AttentionSetup, page_multiple: int, head_multiple: int = 1) -> None:
        """The library reads pages if the block size and the head size are multiples of these."""
        super().__init__(setup)
        sizes_suit = setup.block_size % page_multiple == 0 and setup.head_size % head_multiple == 0
        self._paged = sizes_suit and setup.kv_dtype == setup.dtype
        if self._paged:
            self.graphs = ("decode",)
            options = {"dtype": torch.int32, "device": setup.device}
            self._query_starts, self._key_starts, self._key_counts = (
                torch.zeros(setup.max_pieces + 1, **options)  # type: ignore[call-overload]
                for _ in range(3)
            )
            self._tables = self._key_counts.new_zeros(setup.max_pieces, setup.table_width)

    @abstractmethod
    def call(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, window: int) -> Tensor: ...

    def prepare(self, batch: AttentionBatch) -> None:
        if not self._paged:
            super().prepare(batch)
            return
        AttentionBackend.prepare(self, batch)
        padded = batch.padded()
        chunks, setup = len(padded.slots), self.setup
        upload_into(self._query_starts, running_total(padded.counts))
        upload_into(self._key_starts, running_total(padded.lengths))
        upload_into(self._key_counts, padded.lengths.astype(np.int32))
        slots = upload(padded.slots.astype(np.int64), setup.device)
        torch.index_select(batch.tables, 0, slots, out=self._tables[:chunks])
        # A graph keeps the numbers that it was captured with, so a decode states the limit.
        limit = setup.table_width * setup.block_size
        self._lengths = Lengths(
            self._query_starts[: chunks + 1],
            self._key_starts[: chunks + 1],
            int(batch.counts.max()),
            limit if batch.kind == "decode" else int(batch.lengths.max()),
            self._key_counts[:chunks],
            self._tables[:chunks],
        )

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        if self._paged:
            return self.call(queries, keys, values, self._lengths, window)
        return super().attend(queries, keys, values, window)

    def attend_run(self, q: Tensor, k: Tensor, v: Tensor, run: Run, window: int) -> Tensor:
        lengths = Lengths(run.query_starts, run.key_starts, max(run.counts), max(run.lengths))
        return self.call(q, k, v, lengths, window)
