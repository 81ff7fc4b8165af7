"""Copying KV blocks to host memory and back, in order with the steps."""

from array import array
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from execution.memory.footprint import SWAP_STAGING_BYTES
from execution.memory.integrity import SealedPool
from gpu_ops.transfer import upload


class Swapper:
    """A block's pages lie apart on the device and together on the host, so they are staged."""

    def __init__(self, pool: SealedPool, host: Tensor) -> None:
        self._pool, self._host = pool, host
        # Each is [blocks, pages, words]. On the host a block's words lie end to end.
        kinds = [pages for pages in (pool.pages, pool.draft_pages) if len(pages)]
        self._blocks = [pages.flatten(2).view(torch.int32).transpose(0, 1) for pages in kinds]
        count = max(1, SWAP_STAGING_BYTES // host[0].nbytes)
        self._staging = pool.words.new_empty(count, *host.shape[1:])
        self._aside = torch.cuda.Stream() if self._staging.is_cuda else None

    def to_host(self, pairs: array) -> None:
        """The step waits only for the gathering: the last copy runs beside it."""
        for host_blocks, blocks, staged in self._batches(pairs):
            numbers = upload(blocks, staged.device)
            for in_pool, part in self._parts(staged):
                torch.index_select(in_pool, 0, numbers, out=part)
            if self._aside:
                self._aside.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._aside):
                for there, here in self._runs(host_blocks, staged):
                    there.copy_(here, non_blocking=True)

    def from_host(self, pairs: array) -> None:
        for host_blocks, blocks, staged in self._batches(pairs):
            for there, here in self._runs(host_blocks, staged):
                here.copy_(there, non_blocking=True)
            numbers = upload(blocks, staged.device)
            for in_pool, part in self._parts(staged):
                in_pool.index_copy_(0, numbers, part)
            self._pool.seal(blocks)

    def _parts(self, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The target's pages and any drafter's, each with its place in the staged blocks."""
        parts = staged.split([in_pool[0].numel() for in_pool in self._blocks], dim=1)
        for in_pool, part in zip(self._blocks, parts, strict=True):
            yield in_pool, part.unflatten(1, in_pool.shape[1:])

    def _batches(self, pairs: array) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
        table = np.asarray(pairs, np.int64).reshape(-1, 2)
        for first in range(0, len(table), len(self._staging)):
            host_blocks, blocks = table[first : first + len(self._staging)].T
            if self._aside:
                torch.cuda.current_stream().wait_stream(self._aside)
            yield host_blocks, blocks, self._staging[: len(host_blocks)]

    def _runs(self, host_blocks: np.ndarray, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        runs = np.split(host_blocks, np.flatnonzero(np.diff(host_blocks) != 1) + 1)
        for run, part in zip(runs, staged.split(list(map(len, runs))), strict=True):
            yield self._host[run[0] : run[-1] + 1], part
