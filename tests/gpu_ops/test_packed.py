"""The kernels for packed weights against their twin. Without a GPU, the CUDA C runs emulated."""

import shutil

import pytest
import torch

from gpu_ops.cuda import nvrtc
from gpu_ops.cuda_ops import CudaOps
from gpu_ops.kernels import quantized_matmul as tiled
from gpu_ops.torch_ops import Norm, TorchOps
from gpu_ops.triton_ops import TritonOps
from gpu_ops.weight_layout import to_fp8
from tests.gpu_ops.random_experts import random, stacked
from tests.support.emulation import emulated_kernel
from tests.support.hardware import DEVICE, GPU, KERNEL_DTYPES, TOLERANCE, needs_gpu, relative_error

KINDS = [
    ("int4", 128),
    ("int4", 32),
    ("int8", 64),
    ("fp8", 0),
    ("fp8", 128),
    ("fp4", 16),
    ("fp4", 32),
]
DTYPES = KERNEL_DTYPES[:-1]


@pytest.fixture(scope="module", autouse=True)
def emulated():
    def build(code, name):
        if not shutil.which("g++"):
            pytest.skip("needs a GPU, or g++ to emulate one")
        return emulated_kernel(code, name)

    with pytest.MonkeyPatch.context() as patch:
        if not GPU:
            patch.setattr(nvrtc, "compiled", build)
            patch.setattr(nvrtc, "Kernel", lambda function: function)
        yield


def random_linear(codes, group, outputs, inputs, dtype):
    torch.manual_seed(0)
    linear = stacked(1, outputs, inputs, dtype, codes, group)
    return linear._replace(bias=random(outputs, dtype=dtype) / 4)


def check(ops, linear, tokens, dtype, tolerance):
    x = torch.randn(tokens, linear.packing.inputs, device=DEVICE).to(dtype)
    norm = Norm(torch.randn_like(x[0]), 1e-5)

    def everything(ops):
        summed = x[:, : len(linear.weight)].clone()
        ops.project_onto(summed, x, linear)
        return summed, ops.project(x, linear, norm), ops.project_gated(x, linear, norm)

    for got, expected in zip(everything(ops), everything(TorchOps()), strict=True):
        assert got.shape == expected.shape and relative_error(got, expected) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("codes", "group"), KINDS)
def test_the_cuda_kernels(codes, group, dtype):
    sizes = {1: 9800 if GPU else 1096, 5: 328, 30: 328}
    for tokens, inputs in sizes.items():
        linear = random_linear(codes, group, 128 if GPU else 16, inputs, dtype)
        check(CudaOps(), linear, tokens, dtype, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("codes", "group"), KINDS)
def test_the_triton_kernels(codes, group, dtype):
    tolerance = 8e-2 if codes == "fp8" and GPU else TOLERANCE[dtype]  # FP8 activations
    for tokens, inputs in {3: 1104, 300 if GPU else 20: 256}.items():
        check(TritonOps(), random_linear(codes, group, 80, inputs, dtype), tokens, dtype, tolerance)


@needs_gpu
@pytest.mark.parametrize(("codes", "group"), KINDS)
def test_every_tiling(codes, group):
    linear = random_linear(codes, group, 256, 1024, torch.bfloat16)
    for tokens in TritonOps().warm_up_rows(quantized=True):
        check(TritonOps(), linear, tokens, torch.bfloat16, 8e-2 if codes == "fp8" else 2e-2)


@pytest.mark.parametrize("group", [0, 128])
def test_products_in_fp8(group):
    linear = random_linear("fp8", group, 80, 1152, torch.float16)
    x, scales = to_fp8(torch.randn(5, 1152, device=DEVICE))
    out = torch.empty(5, 80, dtype=torch.float16, device=DEVICE)
    tiled.multiply(x, linear, out, False, scales)
    expected = TorchOps().project(x.float() * scales, linear._replace(bias=linear.bias.float()))
    assert relative_error(out, expected) < 1e-2
