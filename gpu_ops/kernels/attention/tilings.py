"""How the paged kernels share out a layer's work.

Hopper's choices are the fastest measured, and the other chips' just fit.
"""

from typing import NamedTuple

import triton

from gpu_ops.kernels.attention.paged import Tiling
from gpu_ops.kernels.chips import Chip

MANY_ROWS = 2048
_FEW_ROWS = 16
_HOPPER_SHARED_BYTES = 224 * 1024


class Head(NamedTuple):
    value_size: int
    itemsize: int  # of the queries
    fp8: bool  # whether the pool is

    @property
    def nbytes(self) -> int:
        return self.value_size * self.itemsize


def group_size(gpu: Chip, head: Head, sharers: int) -> int:
    """How many of a KV head's query heads one program takes. Their sums fill its registers."""
    most = 128
    if head.nbytes > 256:
        most = 64 if _is_large(gpu) and head.itemsize == 2 else max(16, 2**14 // head.nbytes)
    return max(size for size in range(1, most + 1) if sharers % size == 0)


def tile_tiling(gpu: Chip, head: Head, group: int, rows: int) -> Tiling:
    least = _rows_for(group)
    if head.nbytes > 256:
        if not _is_large(gpu) or head.itemsize > 2:
            return _smallest(head, max(least, 32 if head.nbytes <= 512 else 16))
        return Tiling(128, 32, 8, 3) if head.nbytes <= 512 else Tiling(64, 32, 8, 3)
    if gpu.shared_bytes < _HOPPER_SHARED_BYTES:
        return Tiling(max(64, least), 64, 4, 3)
    stages = 3 if head.fp8 else 5
    # With 16 warps Triton doesn't use tensor memory, and the sums then spill from the registers.
    if rows >= MANY_ROWS and not gpu.has_tensor_memory:
        return Tiling(256, 64, 16, stages)
    return Tiling(128, 64, 8, stages)


def span_tiling(gpu: Chip, head: Head, group: int, rows: int) -> Tiling:
    least = _rows_for(group)
    if head.nbytes > 256:
        if not _is_large(gpu) or head.itemsize > 2:
            return _smallest(head, least)
        return Tiling(least, 32, 4 if least * head.nbytes <= 2**14 else 8, 3)
    if head.fp8:  # Decoding it takes registers and arithmetic.
        return Tiling(least, 64, 4, 3)
    # Few programs need many stages to keep memory busy. On smaller chips those leave room for few.
    is_deep = rows <= _FEW_ROWS or (_is_large(gpu) and least == 16)
    return Tiling(least, 32, 1, 5) if is_deep else Tiling(least, 32, 2, 3)


def _is_large(gpu: Chip) -> bool:
    return gpu.shared_bytes >= _HOPPER_SHARED_BYTES and not gpu.has_tensor_memory


def _rows_for(group: int) -> int:
    return max(16, triton.next_power_of_2(group))


def _smallest(head: Head, rows: int) -> Tiling:
    """It fits in 99 KiB of shared memory."""
    return Tiling(rows, 32, 4, 1) if head.nbytes <= 512 else Tiling(rows, 16, 8, 1)
