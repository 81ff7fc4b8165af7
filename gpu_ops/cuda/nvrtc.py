"""Compiling a kernel with CuPy, and launching it on torch's stream.

The launch goes to the driver, since CuPy has no way to ask for Hopper's overlapping launches.
"""

import ctypes
import functools
import re
from importlib import resources
from typing import Any

import torch
from torch import Tensor

_OVERLAP = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_CLUSTER = 4  # CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
_SHARED_LIMIT = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

Argument = Tensor | float | ctypes.Array | None


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint * 16))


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
    # NVRTC is given one text, so that CuPy's cache sees a change in a header too.
    return defines + re.sub(r'#include "(.+)"', lambda match: _text(match[1]), _text(file))


def _text(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text()


def c_value(argument: Argument) -> Any:
    if isinstance(argument, ctypes.Array):
        return argument
    if isinstance(argument, int | float):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def compiled(code: str, name: str) -> Any:
    import cupy

    return cupy.RawKernel(code, name, ("--std=c++17",)).kernel


def hopper_binary(code: str) -> bytes:
    """With the instructions that no other GPU has, which `cupy.RawKernel` can't ask for."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(code, "hopper.cu", [], [])
    try:
        nvrtc.compileProgram(program, ["--std=c++17", "-arch=sm_90a"])
        return nvrtc.getCUBIN(program)
    finally:
        nvrtc.destroyProgram(program)


def loaded(binary: bytes, name: str) -> Any:
    from cupy.cuda import Module

    module = Module()
    module.load(binary)
    return module.get_function(name)


class Kernel:
    """It must call `await_inputs` before it touches anything that a step changes."""

    def __init__(self, function: Any, shared_bytes: int = 0) -> None:
        self._function, self._shared_bytes = function, shared_bytes
        self._address = ctypes.c_void_p(function.ptr)
        self._overlaps = torch.cuda.get_device_capability() >= (9, 0)
        if shared_bytes:
            driver("cuFuncSetAttribute", self._address, _SHARED_LIMIT, shared_bytes)

    def __call__(self, blocks: int, threads: int, *arguments: Argument, cluster: int = 1) -> None:
        values = list(map(c_value, arguments))
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        config = self._config(blocks, threads, cluster)
        driver("cuLaunchKernelEx", ctypes.byref(config), self._address, addresses, None)

    def most_clusters(self, threads: int, cluster: int) -> int:
        """How many the GPU runs at once. Each lies within one of its groups of processors."""
        count, config = ctypes.c_int(), self._config(cluster, threads, cluster)
        arguments = ctypes.byref(count), self._address, ctypes.byref(config)
        driver("cuOccupancyMaxActiveClusters", *arguments)
        return count.value

    def _config(self, blocks: int, threads: int, cluster: int) -> _Config:
        attributes = [_Attribute(_OVERLAP, (1,))] if self._overlaps else []
        if cluster > 1:
            attributes.append(_Attribute(_CLUSTER, (cluster, 1, 1)))
        shape = (blocks, 1, 1), (threads, 1, 1), self._shared_bytes
        stream = torch.cuda.current_stream().cuda_stream
        return _Config(*shape, stream, (_Attribute * 2)(*attributes), len(attributes))


def driver(function: str, *arguments: Any) -> None:
    if code := getattr(_library(), function)(*arguments):
        raise RuntimeError(f"CUDA error {code} in {function}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
