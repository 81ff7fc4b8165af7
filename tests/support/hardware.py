import pytest
import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
# Triton's interpreter has no bfloat16.
KERNEL_DTYPES = (
    [torch.bfloat16, torch.float16, torch.float32] if GPU else [torch.float16, torch.float32]
)
TOLERANCE = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def relative_error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()
