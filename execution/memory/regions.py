"""Raw allocations that one process owns and others map, and the tensors laid over them.

torch's own sharing counts references, and leaks when a process is killed. Here the kernel or the
driver frees the memory with its last user.
"""

import mmap
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from contracts.arithmetic import ceil_div
from contracts.errors import StartupError
from contracts.hardware import CHECKSUM_BYTES, GIB, RegionHandle, TensorShape

_ALIGNMENT = 256
_GPU_PAGE_BYTES = 2**21  # the driver shares memory between processes in whole pages


class Region:
    def __init__(self, handle: RegionHandle, data: Tensor) -> None:
        self.handle = handle
        self.data = data
        self.tensors = {
            name: data[offset : offset + form.nbytes]
            .view(getattr(torch, form.dtype))
            .view(form.shape)
            for name, (offset, form) in handle.tensors.items()
        }

    @classmethod
    def allocate(cls, tensors: dict[str, TensorShape], device: torch.device) -> "Region":
        """Zeroed memory that lives as long as this process, or any that has mapped it."""
        table, end = {}, 0
        for name, form in tensors.items():
            table[name] = (end, form)
            end += _round_up(form.nbytes, _ALIGNMENT)
        nbytes = _round_up(end, CHECKSUM_BYTES)
        if device.type == "cpu":
            # Not /dev/shm, which is often 64 MB in a container, and whose names outlive a kill.
            descriptor = os.memfd_create("stillup")
            os.ftruncate(descriptor, nbytes)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
            return cls.map(RegionHandle(path.encode(), nbytes, table), device)
        runtime = _cupy().cuda.runtime
        try:
            pointer = runtime.malloc(_round_up(nbytes, _GPU_PAGE_BYTES))
        except runtime.CUDARuntimeError as error:
            raise StartupError(
                f"Can't allocate {nbytes / GIB:.1f} GiB on the GPU ({error}). Free the GPU, or "
                "lower gpu_memory_utilization."
            ) from None
        handle = RegionHandle(runtime.ipcGetMemHandle(pointer), nbytes, table)
        region = cls(handle, _device_bytes(pointer, nbytes).zero_())
        torch.cuda.synchronize()
        return region

    @classmethod
    def map(cls, handle: RegionHandle, device: torch.device) -> "Region":
        if device.type == "cpu":
            with Path(handle.key.decode()).open("r+b") as file:
                memory = mmap.mmap(file.fileno(), handle.nbytes)
            return cls(handle, torch.frombuffer(memory, dtype=torch.uint8))
        pointer = _cupy().cuda.runtime.ipcOpenMemHandle(handle.key)
        return cls(handle, _device_bytes(pointer, handle.nbytes))

    def pin(self) -> None:
        """Lock host memory, so that the GPU can copy it without the CPU."""
        runtime = _cupy().cuda.runtime
        try:
            runtime.hostRegister(self.data.data_ptr(), self.handle.nbytes, 0)
        except runtime.CUDARuntimeError as error:
            raise StartupError(
                f"Can't pin {self.handle.nbytes / GIB:.1f} GiB of host memory ({error}). "
                "Lower swap_space."
            ) from None


def map_from_peer(handle: RegionHandle) -> int:
    """The address at which this process's GPU reaches a region on another GPU of its node."""
    runtime = _cupy().cuda.runtime
    try:
        return runtime.ipcOpenMemHandle(handle.key)
    except runtime.CUDARuntimeError as error:
        raise StartupError(f"can't map another GPU's memory ({error})") from None


def _round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def _cupy() -> Any:
    try:
        import cupy
    except ImportError:
        major = str(torch.version.cuda).partition(".")[0]
        raise StartupError(
            f"Serving on a GPU needs CuPy. Install Stillup with its cuda{major} extra."
        ) from None
    return cupy


def _device_bytes(pointer: int, nbytes: int) -> Tensor:
    cupy = _cupy()
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer, nbytes, None, 0), 0)
    return torch.from_dlpack(cupy.ndarray(nbytes, cupy.uint8, memory))
