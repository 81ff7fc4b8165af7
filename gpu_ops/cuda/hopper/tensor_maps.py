"""A tensor as Hopper's copy engine sees it."""

import ctypes
import functools

from gpu_ops.cuda import nvrtc

_MAP_BYTES = 128
# These are cuTensorMapEncodeTiled's names for an element's bytes, and for a swizzled line's.
_ELEMENTS = {1: 0, 2: 1, 4: 2}
_SWIZZLES = {0: 0, 64: 2, 128: 3}
_PROMOTE_256 = 3  # The L2 cache fetches 256 bytes at a time.


@functools.lru_cache(maxsize=8192)
def tensor_map(
    address: int,
    element_bytes: int,
    sizes: tuple[int, ...],  # the innermost first
    strides: tuple[int, ...],  # in bytes, of all but the innermost
    box: tuple[int, ...],  # what one copy takes. Any of it that is outside the tensor reads as 0.
    swizzle: int = 0,
) -> ctypes.Array:
    space = ctypes.create_string_buffer(2 * _MAP_BYTES)
    aligned = (ctypes.c_char * _MAP_BYTES).from_buffer(space, -ctypes.addressof(space) % _MAP_BYTES)
    wide, narrow = ctypes.c_uint64 * len(sizes), ctypes.c_uint32 * len(sizes)
    tensor = len(sizes), ctypes.c_void_p(address), wide(*sizes), wide(*strides)
    copy = narrow(*box), narrow(*[1] * len(sizes)), 0, _SWIZZLES[swizzle], _PROMOTE_256, 0
    nvrtc.driver("cuTensorMapEncodeTiled", aligned, _ELEMENTS[element_bytes], *tensor, *copy)
    return aligned
