"""LoRA's addition to a product, for a step whose rows have different adapters, or none."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from contracts.steps import NO_ADAPTER
from gpu_ops.transfer import upload_into

TILE_ROWS = 16


class LoraBatch:
    """Which adapter each of a step's rows has, at fixed addresses that CUDA graphs can read."""

    def __init__(self, adapter_slots: int, max_rows: int, device: torch.device) -> None:
        self._adapter_slots = adapter_slots
        self.is_active = False  # Otherwise no row has one, and the tensors are stale.
        self.row_slots = torch.zeros(max_rows, dtype=torch.int32, device=device)
        # The kernels' work list. A tile is an adapter slot, then rows that have it, then -1s.
        shape = self.tile_count(max_rows), 1 + TILE_ROWS
        self.tiles = torch.zeros(shape, dtype=torch.int32, device=device)

    def tile_count(self, rows: int) -> int:
        """The most that a step can need: each adapter, and the base, may leave one nearly empty."""
        groups = min(rows, self._adapter_slots + 1)
        return (rows + groups * (TILE_ROWS - 1)) // TILE_ROWS

    def prepare(self, chunk_slots: np.ndarray, counts: np.ndarray, rows: int) -> None:
        """Takes each chunk's adapter slot and tokens. Any further rows are a graph's padding."""
        self.is_active = bool((chunk_slots != NO_ADAPTER).any())
        if not self.is_active:
            return
        row_slots = np.full(rows, NO_ADAPTER, np.int32)
        row_slots[: counts.sum()] = np.repeat(chunk_slots, counts)
        order = np.argsort(row_slots, kind="stable")
        slots = row_slots[order]
        places = (np.arange(rows) - np.searchsorted(slots, slots)) % TILE_ROWS
        numbers = np.cumsum(places == 0) - 1
        tiles = np.full((self.tile_count(rows), 1 + TILE_ROWS), -1, np.int32)
        tiles[numbers, 0], tiles[numbers, 1 + places] = slots, order
        upload_into(self.row_slots, row_slots)
        upload_into(self.tiles, tiles)


class Lora(NamedTuple):
    """Every slot's update to one matrix, whose outputs may be those of several projections."""

    a: Tensor  # [slots, projections * rank, inputs]
    b: Tensor  # [slots, rank, outputs], with the adapter's scale multiplied in
    widths: list[int]  # each projection's outputs
    projection_of: Tensor  # int32 [outputs]
    batch: LoraBatch


def add_lora(out: Tensor, x: Tensor, lora: Lora) -> Tensor:
    """In place. All rows go through all slots, which keeps the shapes fixed for a graph."""
    slots, rank = lora.b.shape[:2]
    shrunk = own_rows(torch.bmm(x.expand(slots, -1, -1), lora.a.mT), lora)
    projections = out.split(lora.widths, 1), shrunk.split(rank, 2), lora.b.split(lora.widths, 2)
    for columns, own_shrunk, b in zip(*projections, strict=True):
        columns += own_shrunk.transpose(0, 1).flatten(1) @ b.flatten(0, 1)
    return out


def own_rows(shrunk: Tensor, lora: Lora) -> Tensor:
    """[slots, tokens, ...], with zeros where the slot isn't the token's."""
    slots, tokens = shrunk.shape[:2]
    is_own = lora.batch.row_slots[:tokens] == torch.arange(slots, device=shrunk.device)[:, None]
    return torch.where(is_own[:, :, None], shrunk.flatten(2), 0).view(shrunk.shape)
