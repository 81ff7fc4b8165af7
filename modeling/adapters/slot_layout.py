"""Where each matrix's A and B lie in an adapter slot. It is pure, and free of torch.

A slot has room for an adapter of the highest rank on every projection. It is one run of memory,
so that one copy fills it and one checksum covers it. What an adapter lacks is zeros.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from contracts.arithmetic import ceil_div
from contracts.hardware import CHECKSUM_BYTES, TensorShape
from modeling.checkpoint.slices import Slice, WeightTable

if TYPE_CHECKING:
    from torch import Tensor

SLOTS_TENSOR = "adapter_slots"  # among a rank's weights
_SMALLEST_RANK = 16  # for tensor cores


@dataclass(frozen=True)
class AdaptedMatrix:
    projections: list[list[Slice]]  # each run of its slices that are of one module
    rank: int
    start: int  # in the slot

    @property
    def widths(self) -> list[int]:
        return [sum(each.shape[0] for each in slices) for slices in self.projections]

    @property
    def end(self) -> int:
        return self._start_of_b + self.rank * sum(self.widths)

    def views(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """A and B as `gpu_ops.lora.Lora` has them, of one slot or of all."""
        a, b = slots[..., self.start : self._start_of_b], slots[..., self._start_of_b : self.end]
        return a.unflatten(-1, (-1, self._inputs)), b.unflatten(-1, (self.rank, -1))

    @property
    def _inputs(self) -> int:
        return self.projections[0][0].shape[1]

    @property
    def _start_of_b(self) -> int:
        return self.start + len(self.projections) * self.rank * self._inputs


def slot_layout(table: WeightTable, max_rank: int) -> dict[str, AdaptedMatrix]:
    """By the matrices' names. The kernels need a rank that is a power of two."""
    rank = max(_SMALLEST_RANK, 1 << (max_rank - 1).bit_length())
    layout, start = {}, 0
    for name, weight in table.items():
        if weight.adaptable:
            runs = groupby(weight.slices, key=lambda each: each.module)
            layout[name] = AdaptedMatrix([list(slices) for _, slices in runs], rank, start)
            start = layout[name].end
    return layout


def slots_shape(layout: dict[str, AdaptedMatrix], slots: int, dtype: str) -> TensorShape:
    elements = max(matrix.end for matrix in layout.values())
    return TensorShape((slots, ceil_div(elements, CHECKSUM_BYTES) * CHECKSUM_BYTES), dtype)
