"""Devices, and memory that one process owns and others map."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int64": 8, "int32": 4}
DTYPE_BYTES |= {"float8_e4m3fn": 1, "float8_e5m2": 1, "uint8": 1}
GIB = 2**30
CHECKSUM_BYTES = 2**16  # Memory that has a checksum is a whole number of these.

# How one GPU reaches the memory of another.
PeerLink = Literal["same GPU", "nvlink", "pcie", "none"]


@dataclass(frozen=True, slots=True)
class Device:
    kind: str  # "cuda" or "cpu"
    name: str = "CPU"
    capability: tuple[int, int] = (0, 0)
    total_bytes: int = 0
    free_bytes: int = 0  # before the engine took any
    uuid: str = ""
    label: str = "cpu"  # as its node numbers it, such as "cuda:2"
    libraries: frozenset[str] = frozenset()  # the attention libraries installed on its node
    flashinfer_version: str | None = None  # None if it isn't installed, or the GPU is imagined

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    @property
    def ampere_or_later(self) -> bool:
        """Triton, bfloat16 and FlashAttention all start there."""
        return self.capability >= (8, 0)


@dataclass(frozen=True, slots=True)
class TensorShape:
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, slots=True)
class RegionHandle:
    """Lets another process on the same node map a raw allocation and find its tensors."""

    key: bytes  # a CUDA IPC handle, or the path of a memory file
    nbytes: int
    tensors: dict[str, tuple[int, TensorShape]]  # with their offsets


class Pools(NamedTuple):
    device: RegionHandle
    host: RegionHandle | None
