"""Compiling a kernel with CuPy, and launching it on torch's stream.

The launch goes to the driver, since CuPy has no way to ask for Hopper's overlapping launches.
"""

import ctypes
import functools
from importlib import resources
from typing import Any

import torch
from torch import Tensor

_OVERLAP = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint64 * 8))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


def source(file: str, **constants: int) -> str:
    defines = "".join(f"#define {name} {value:d}\n" for name, value in constants.items())
    return defines + resources.files(__package__).joinpath(file).read_text()


def c_value(argument: Tensor | float | None) -> Any:
    if isinstance(argument, int | float):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


class Kernel:
    """It must call `await_inputs` before it touches anything that a step changes."""

    def __init__(self, code: str, name: str) -> None:
        import cupy

        self._function = cupy.RawKernel(code, name, ("--std=c++17",)).kernel
        self._overlaps = torch.cuda.get_device_capability() >= (9, 0)
        self._attribute = ctypes.pointer(_Attribute(_OVERLAP, (1,)))

    def __call__(self, blocks: int, threads: int, *arguments: Tensor | float | None) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        config = _Config(
            (blocks, 1, 1), (threads, 1, 1), 0, stream, self._attribute, self._overlaps
        )
        values = list(map(c_value, arguments))
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        function = ctypes.c_void_p(self._function.ptr)
        if code := _driver().cuLaunchKernelEx(ctypes.byref(config), function, addresses, None):
            raise RuntimeError(f"CUDA error {code} in launching a kernel")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
