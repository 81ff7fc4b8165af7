"""The kernels compile for GPUs that aren't here, and fit them.

ALL_TILINGS=1 adds the smaller tilings and the other types, and compiles each for every chip. Set it
after changing a Triton kernel.
"""

import ctypes
import importlib.metadata
import json
import os
import re
import subprocess
import sys

import pytest
import torch

from gpu_ops.cuda import all_reduce, packed
from gpu_ops.cuda.hopper import product as hopper_product
from gpu_ops.cuda.hopper import tiles as hopper_tiles
from gpu_ops.kernels import quantized_matmul as triton_packed
from gpu_ops.kernels.attention.tilings import Head, tile_tiling
from tests.gpu_ops.absent_chips import CHIPS, REGISTERS, TENSOR_MEMORY_COLUMNS
from tests.support.hardware import GPU
from tests.support.server import ROOT

# For each thread. The fastest tilings measured on an H100 spill up to 176, so a little is no harm.
MOST_SPILLED_BYTES = 192

needs_nvrtc = pytest.mark.skipif(GPU, reason="CUDA 12's compiler comes with the dev extra")


@pytest.fixture(scope="module")
def compiled():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu_ops.compile_kernels"]
    if os.environ.get("ALL_TILINGS"):
        command.append("--all")
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def launched_kernels():
    """The product's Triton functions that are given a grid. The others are only called by these."""
    paths = [
        path for package in ("gpu_ops", "attention") for path in ROOT.glob(f"{package}/**/*.py")
    ]
    for path in paths:
        source, module = path.read_text(), ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in re.findall(r"^@triton\.jit.*?^def (\w+)", source, re.MULTILINE | re.DOTALL):
            if re.search(rf"\b{name}\[", source):
                yield f"{module}.{name}"


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("chip", CHIPS)
def test_every_triton_kernel_is_compiled(compiled, chip):
    names = {kernel["kernel"] for kernel in compiled if kernel["chip"] == chip}
    assert names == set(launched_kernels()), "Each kernel needs a call in kernel_calls.py."


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("chip", CHIPS)
def test_the_triton_kernels_fit(compiled, chip):
    limits = {
        "shared_bytes": CHIPS[chip].shared_bytes,
        "tensor_memory_columns": TENSOR_MEMORY_COLUMNS,
        "registers": REGISTERS,
        "spilled_bytes": MOST_SPILLED_BYTES,
    }
    kernels = [kernel for kernel in compiled if kernel["chip"] == chip]
    for resource, limit in limits.items():
        assert not [kernel for kernel in kernels if kernel[resource] > limit], resource
    uses_tensor_memory = any(kernel["tensor_memory_columns"] for kernel in kernels)
    assert uses_tensor_memory == CHIPS[chip].has_tensor_memory


def test_the_h100_keeps_the_large_tilings_that_were_fastest_on_it(monkeypatch):
    monkeypatch.setattr(triton_packed, "chip", lambda device: CHIPS["H100"])
    dtype = torch.bfloat16
    assert tile_tiling(CHIPS["H100"], Head(128, 2, fp8=False), 4, 2048) == (256, 64, 16, 5)
    for tokens, tiling in {64: (128, 64, 8, 4, 2), 300: (128, 128, 4, 3, 2)}.items():
        x = torch.empty(tokens, 4096, dtype=dtype)
        assert triton_packed.choose_tiling(x, 4096, grouped=True)[:5] == tiling


def assert_compiles(source, architecture):
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    nvrtc = ctypes.CDLL(next(f for f in files if f.name == "libnvrtc.so.12").locate())
    options = f"-arch={architecture} --std=c++17 --ptxas-options=-v".encode().split()
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(2**20)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, 3, (ctypes.c_char_p * 3)(*options))
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.value.decode()
    return log.value.decode()


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_70", "sm_75", "sm_80", "sm_90"])
def test_the_kernels_for_packed_weights_compile(architecture):
    dtype = torch.bfloat16 if architecture >= "sm_80" else torch.float16
    for codes, runs, tokens in (("int4", 1, 1), ("int8", 2, 2), ("fp8", 4, 4), ("fp4", 1, 1)):
        assert_compiles(packed.source(codes, dtype, runs, tokens), architecture)


@needs_nvrtc
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, hopper_tiles.Shape(128, 128, 32, 8, 4, 16, 0)),
        (torch.float16, hopper_tiles.Shape(256, 256, 16, 8, 2, 16, 1024)),
        pytest.param(
            torch.bfloat16, hopper_tiles.Shape(576, 512, 128, 1, 64, 16, 0), marks=pytest.mark.slow
        ),
    ],
    ids=["128", "256 in a window", "latent"],
)
def test_hoppers_attention_compiles(dtype, shape):
    assert_compiles(hopper_tiles.source(dtype, shape), "sm_90a")


@pytest.mark.slow
@needs_nvrtc
@pytest.mark.parametrize(
    "kind", [(), ("int4", 128), ("int4", 32), ("fp4", 16), ("fp8", 128)], ids=str
)
def test_hoppers_products_compile_and_stay_asynchronous(kind):
    kind = hopper_product.Kind(*kind)
    for form in hopper_product.FORMS[kind.bits]:
        layout = hopper_product.Layout(kind, form)
        log = assert_compiles(hopper_product.source(layout, torch.bfloat16), "sm_90a")
        assert "registers" in log and "serialized" not in log
        assert layout.stages > 2 and layout.shared_bytes <= CHIPS["H100"].shared_bytes


def test_hoppers_attention_fits():
    needs = [hopper_tiles.shared_bytes(*sizes) for sizes in hopper_tiles.FORMS]
    assert max(needs) <= CHIPS["H100"].shared_bytes


@needs_nvrtc
@pytest.mark.parametrize(
    ("architecture", "ranks", "dtype"),
    [("sm_70", 2, torch.float16), ("sm_80", 3, torch.float32), ("sm_90", 8, torch.bfloat16)],
    ids=str,
)
def test_the_all_reduce_compiles(architecture, ranks, dtype):
    assert_compiles(all_reduce.source(ranks, dtype), architecture)
