"""For libraries without paging or FP8: copy each run of requests' keys into a plain tensor."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from attention.choice import GATHERED_KEYS
from attention.interface import AttentionBackend, AttentionBatch
from gpu_ops.transfer import upload


@dataclass(frozen=True, eq=False)
class Run:
    """Neighbouring chunks, with their keys end to end. Those behind every window are left out."""

    rows: slice
    counts: list[int]
    lengths: list[int]
    query_starts: Tensor  # int32 [chunks + 1]
    key_starts: Tensor
    slot_mapping: Tensor


class GatheringAttention(AttentionBackend):
    def prepare(self, batch: AttentionBatch) -> None:
        super().prepare(batch)
        self._first_seen = batch.first_seen(self.setup.reach)
        self.runs = [self._run(chunks) for chunks in _split(batch.lengths - self._first_seen)]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        out = queries.new_empty(queries.shape)
        for run in self.runs:
            k, v = (gather(pool, run.slot_mapping, queries.dtype) for pool in (keys, values))
            out[run.rows] = self.attend_run(queries[run.rows], k, v, run, window)
        return out

    @abstractmethod
    def attend_run(self, q: Tensor, k: Tensor, v: Tensor, run: Run, window: int) -> Tensor:
        """Each chunk's queries are the last of its tokens. `k` is [keys, KV heads, head size]."""

    def _run(self, chunks: slice) -> Run:
        batch, device, size = self.batch, self.setup.device, self.setup.block_size
        first_seen = self._first_seen[chunks]
        counts, lengths = batch.counts[chunks], batch.lengths[chunks] - first_seen
        key_starts = running_total(lengths)
        positions = np.arange(key_starts[-1]) - np.repeat(key_starts[:-1] - first_seen, lengths)
        blocks = batch.host_tables[np.repeat(batch.slots[chunks], lengths), positions // size]
        first = int(batch.first_rows[chunks.start])
        return Run(
            slice(first, first + int(counts.sum())),
            counts.tolist(),
            lengths.tolist(),
            upload(running_total(counts), device),
            upload(key_starts, device),
            upload(blocks.astype(np.int64) * size + positions % size, device),
        )


def gather(pool: Tensor, slot_mapping: Tensor, dtype: torch.dtype) -> Tensor:
    """The keys or values at `slot_mapping`, of any shape, converted to `dtype`."""
    # As bytes, since not every device can index FP8.
    chosen = pool.flatten(0, 1).view(torch.uint8).index_select(0, slot_mapping.flatten())
    return chosen.view(pool.dtype).to(dtype).unflatten(0, slot_mapping.shape)


def running_total(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)


def _split(lengths: np.ndarray) -> Iterator[slice]:
    first = 0
    while first < len(lengths):
        count = max(1, int((np.cumsum(lengths[first:]) <= GATHERED_KEYS).sum()))
        yield slice(first, first + count)
        first += count
