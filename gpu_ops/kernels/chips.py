"""What kernels need to know about the device that they launch on."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Chip:
    processors: int
    shared_bytes: int  # that one program may use
    capability: int  # 90 is compute capability 9.0

    @property
    def hopper_or_later(self) -> bool:
        return self.capability >= 90

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_tensor_memory(self) -> bool:
        """Data-centre Blackwell keeps a product's sums in tensor memory, which has 512 columns."""
        return 100 <= self.capability < 120


@functools.cache
def chip(device: torch.device) -> Chip:
    if device.type == "cpu":  # Triton's interpreter
        return Chip(processors=4, shared_bytes=0, capability=0)
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    return Chip(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, capability)


def overlapping(device: torch.device) -> dict[str, Any]:
    """Launch options that let a kernel start while the one before it ends, from Hopper on.

    Such a kernel must wait, as `await_inputs` does, before it touches anything that a step changes.
    Until then even the kernel before last may be running, since some let the next start at once.
    """
    able = chip(device).hopper_or_later
    return {"OVERLAP": able, "launch_pdl": able}


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(address: tl.tensor, BYTES: tl.constexpr) -> None:
    """Have one thread ask for these bytes to be brought to the L2 cache. From Hopper on."""
    tl.inline_asm_elementwise(
        """{
            .reg .pred first;
            mov.u32 $0, %tid.x;
            setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2;
        }""",
        "=r,l,r",
        [address.to(tl.int64), tl.full((), BYTES, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )
