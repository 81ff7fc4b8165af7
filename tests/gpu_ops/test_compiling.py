import ctypes
import importlib.metadata
import os
import subprocess
import sys

import pytest
import torch

from gpu_ops.cuda import hopper_tiles, packed
from tests.support.hardware import GPU

KERNELS = {
    "_tiles", "_spans", "_matvec", "_normalize", "_gate", "_rotate_and_store", "_floors", "_draw",
    "_pick", "_checksums", "_penalize", "_mask", "_multiply", "_sum", "_dual_chunk",
    "_merge_splits", "_score", "_sparse",
}  # fmt: skip

needs_nvrtc = pytest.mark.skipif(GPU, reason="CUDA 12's compiler comes with the dev extra")


def test_kernels_compile_and_fit_shared_memory():
    """For the most limited GPU that takes them: no FP8, and the least shared memory."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = ["-m", "tests.gpu_ops.compile_kernels", "86", "101376"]
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert {line.split()[0] for line in done.stdout.splitlines()} == KERNELS


def assert_compiles(source, architecture):
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    nvrtc = ctypes.CDLL(next(f for f in files if f.name == "libnvrtc.so.12").locate())
    options = (ctypes.c_char_p * 2)(f"-arch={architecture}".encode(), b"--std=c++17")
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(2**20)
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, 2, options)
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.value.decode()


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_70", "sm_75", "sm_80", "sm_90"])
def test_the_kernels_for_packed_weights_compile(architecture):
    dtype = torch.bfloat16 if architecture >= "sm_80" else torch.float16
    for codes, runs, tokens in (("int4", 1, 1), ("int8", 2, 2), ("fp8", 4, 4)):
        assert_compiles(packed.source(codes, dtype, runs, tokens), architecture)


@needs_nvrtc
@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, 0), (torch.float16, 300)], ids=str)
def test_hoppers_attention_compiles(dtype, window):
    assert_compiles(hopper_tiles.source(dtype, 8, 4, 16, window), "sm_90a")
