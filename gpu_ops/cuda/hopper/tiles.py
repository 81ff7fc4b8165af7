"""Launching the kernel of `tiles.cu`."""

import ctypes
import functools
import math
from typing import NamedTuple

import torch

from gpu_ops.cuda import nvrtc
from gpu_ops.cuda.hopper.tensor_maps import tensor_map
from gpu_ops.kernels.attention.merge import Partials
from gpu_ops.kernels.attention.paged import Layer, Operands
from gpu_ops.kernels.chips import chip

PAGE = 16  # An item's first key must be a multiple of this.

_THREADS, _SLAB = 384, 64
_SPARE_BYTES = 2048  # for alignment and barriers


class Form(NamedTuple):
    rows: int  # of queries in a tile
    keys: int  # in a stage
    stages: int


# By the sizes of keys and values. Each of the larger ones fills the shared memory.
FORMS = {
    (64, 64): Form(128, 128, 4),
    (128, 128): Form(128, 128, 2),
    (256, 256): Form(128, 80, 2),
    (512, 512): Form(64, 80, 1),
    (576, 512): Form(64, 64, 2),
}


class Shape(NamedTuple):
    size: int
    value_size: int
    heads: int
    kv_heads: int
    group: int  # the query heads that one program takes
    block_size: int
    window: int
    sinks: bool = False


def form_for(
    device: torch.device, size: int, value_size: int, block_size: int, kv_dtype: torch.dtype
) -> Form | None:
    """None if the kernel doesn't suit."""
    hopper = chip(device).capability == 90
    fits = block_size % PAGE == 0 and kv_dtype.itemsize == 2
    return FORMS.get((size, value_size)) if hopper and fits else None


def attend(
    operands: Operands,
    partials: Partials,
    layer: Layer,
    programs: int,  # for each group of heads
    spans: bool = False,
) -> None:
    """Take the tiles, or else the spans, for which it needs wide heads and no window or sinks."""
    (queries, keys, values, out, tables, work), (group, window, sinks) = operands, layer
    (blocks, block_size, kv_heads, size), heads = keys.shape, queries.shape[1]
    shape = Shape(size, out.shape[2], heads, kv_heads, group, block_size, window, sinks is not None)
    extent = blocks * block_size, kv_heads * size, keys.stride(1)
    pools = (_tensor_map(pool.data_ptr(), *extent) for pool in (keys, values))
    tensors = queries, out, tables, work, *partials, sinks
    numbers = queries.stride(0), tables.stride(0), int(spans)
    _kernel(queries.dtype, shape)(programs * heads // group, _THREADS, *pools, *tensors, *numbers)


def source(dtype: torch.dtype, shape: Shape) -> str:
    form, groups = FORMS[shape.size, shape.value_size], shape.heads // shape.group
    stages = nvrtc.source(
        "hopper/tile_stages.cu",
        BFLOAT=dtype == torch.bfloat16,
        SIZE=shape.size,
        VALUE_SIZE=shape.value_size,
        GROUPS=groups,
        GROUP=shape.group,
        SLICES=groups // shape.kv_heads,
        KEYS=form.keys,
        STAGES=form.stages,
        BLOCK=shape.block_size,
        WINDOW=shape.window,
        SINKS=shape.sinks,
    )
    scale = f"#define SCALE {math.log2(math.e) / math.sqrt(shape.size)}f\n"
    return scale + stages + nvrtc.source("hopper/tiles.cu")


def shared_bytes(size: int, value_size: int) -> int:
    form = FORMS[size, value_size]
    staged_keys = form.stages * form.keys * (1 if value_size < size else 2)
    staged_queries = form.rows if size > 128 else 0
    return 2 * size * (staged_keys + staged_queries) + _SPARE_BYTES


@functools.cache
def _kernel(dtype: torch.dtype, shape: Shape) -> nvrtc.Kernel:
    function = nvrtc.loaded(nvrtc.hopper_binary(source(dtype, shape)), "tiles")
    return nvrtc.Kernel(function, shared_bytes(shape.size, shape.value_size))


def _tensor_map(address: int, pool_tokens: int, width: int, stride: int) -> ctypes.Array:
    """A layer's keys or values as the copy engine sees them: it takes 64 columns of a page."""
    return tensor_map(address, 2, (width, pool_tokens), (2 * stride,), (_SLAB, PAGE), swizzle=128)
