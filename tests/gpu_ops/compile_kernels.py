"""Compile the Triton kernels for GPUs that aren't here, and print what each needs, as JSON lines.

    python -m tests.gpu_ops.compile_kernels [--chips B200 ...] [--calls int4 ... | --all]

It runs in a process of its own, since the other tests put Triton in its interpreter.

Every chip makes every call, with its own tilings. But a compilation takes seconds, so without --all
a launch is compiled only for the first of the chips that get the same code for it.
"""

import argparse
import functools
import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpu_ops.kernels import chips
from tests.gpu_ops.absent_chips import CHIPS

TILING_OPTIONS = ("ROWS", "TOKENS", "KEYS", "num_warps", "num_stages")
run_kernel = triton.JITFunction.run


class AbsentGpu:
    """Stands in for Triton's driver. A launch only compiles the kernel, which is then kept."""

    def __init__(self):
        self.chip = None
        self.kernels = {}
        self.shares_code = False
        self._compiled = {}  # by launch, and by the instructions that it multiplies with

    def get_current_device(self):
        return self.chip.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.chip.capability, 32)

    def compile(self, function, *arguments, grid, warmup, **options):
        launch, instructions = self._identify(function, arguments, options)
        kernel = self._compiled.get((launch, None)) or self._compiled.get((launch, instructions))
        if not (kernel and self.shares_code):
            kernel = run_kernel(function, *arguments, grid=grid, warmup=True, **options)
            self._compiled[launch, instructions if "tt.dot" in kernel.asm["ttir"] else None] = (
                kernel
            )
        tiling = {name: options[name] for name in TILING_OPTIONS if name in options}
        name = f"{function.__module__}.{function.__name__}"
        self.kernels[kernel] = {"kernel": name, "tiling": tiling}

    def _identify(self, function, arguments, options):
        """What shapes a launch's code, and the chip's instructions for its products, if it has any.

        Ampere, Ada and the RTX 5090 have the same ones, except in FP8.
        """
        instructions = {90: "wgmma", 100: "tcgen05"}.get(self.chip.capability, "mma")
        values = dict(zip(function.arg_names, arguments, strict=False)) | options
        if instructions == "mma":  # The RTX 5090's wait for the kernel before takes no resources.
            values |= dict.fromkeys(values.keys() & {"OVERLAP", "launch_pdl"}, False)
        launch = [(name, getattr(value, "dtype", value)) for name, value in values.items()]
        if any(value is torch.float8_e4m3fn for _, value in launch):
            launch.append(("capability", self.chip.capability))
        return (function, *launch), instructions


@functools.cache
def needs(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack_bytes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "shared_bytes": kernel.metadata.shared,
        "tensor_memory_columns": kernel.metadata.tmem_size or 0,
        "registers": registers * 32 * kernel.metadata.num_warps,
        "spilled_bytes": stack_bytes,  # of each thread
    }


def main():
    gpu = AbsentGpu()
    triton.runtime.driver.set_active(gpu)
    triton.JITFunction.run = lambda *arguments, **options: gpu.compile(*arguments, **options)
    triton.knobs.compilation.disable_line_info = True
    chips.chip = lambda device: gpu.chip
    # The product's modules import `chip` by name, so they come after it is replaced.
    from gpu_ops.cuda.hopper import product as hopper_product
    from gpu_ops.cuda.hopper import tiles as hopper_tiles
    from tests.gpu_ops.kernel_calls import ALL_CALLS, CALLS

    # These two kernels aren't Triton's.
    hopper_product.layout_for = hopper_tiles.form_for = lambda *arguments: None

    parser = argparse.ArgumentParser()
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=CHIPS)
    parser.add_argument("--calls", nargs="+", choices=ALL_CALLS)
    parser.add_argument("--all", action="store_true", help="make the further calls too")
    arguments = parser.parse_args()
    gpu.shares_code = not arguments.all
    for chip in arguments.chips:
        for call in arguments.calls or (ALL_CALLS if arguments.all else CALLS):
            gpu.chip, gpu.kernels = CHIPS[chip], {}
            ALL_CALLS[call]()
            for kernel, launched in gpu.kernels.items():
                record = {"chip": chip, "call": call, **launched, **needs(kernel)}
                print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
