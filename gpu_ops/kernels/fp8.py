"""FP8 by integer arithmetic on bytes, which works on GPUs that have no FP8 instructions.

Scaling a float32 by 2^(bias - 127) lines its exponent up with FP8's, subnormals included.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def as_stored(pool: Tensor) -> tuple[Tensor, int]:
    """A pool as kernels take it, and the MANTISSA to pass: 0 unless it is FP8."""
    bits = _MANTISSA_BITS.get(pool.dtype, 0)
    return pool.view(torch.int8) if bits else pool, bits


@triton.jit
def encode(x: tl.tensor, MANTISSA: tl.constexpr) -> tl.tensor:
    """From float32, rounding to the nearest even and saturating."""
    if MANTISSA:
        dropped: tl.constexpr = 23 - MANTISSA
        largest: tl.constexpr = 448.0 if MANTISSA == 3 else 57344.0
        aligned = tl.minimum(tl.abs(x), largest) * (2.0**-120 if MANTISSA == 3 else 2.0**-112)
        bits = aligned.to(tl.int32, bitcast=True)
        bits = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped
        x = tl.where(x < 0, bits - 128, bits).to(tl.int8)
    return x


@triton.jit
def decode(x: tl.tensor, dtype: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    if MANTISSA:
        sign_and_fields: tl.constexpr = (0x7F << (23 - MANTISSA)) - 2**31
        bits = (x.to(tl.int32) << (23 - MANTISSA)) & sign_and_fields
        x = (bits.to(tl.float32, bitcast=True) * (2.0**120 if MANTISSA == 3 else 2.0**112)).to(
            dtype
        )
    return x
