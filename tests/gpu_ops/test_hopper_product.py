"""Hopper's kernel for a few tokens' products, against torch's. It can't be emulated."""

import pytest
import torch

from gpu_ops.cuda.hopper import product as hopper_product
from gpu_ops.torch_ops import Norm, TorchOps
from gpu_ops.triton_ops import TritonOps
from tests.gpu_ops.absent_chips import CHIPS
from tests.gpu_ops.random_experts import random, stacked
from tests.support.hardware import GPU, TOLERANCE, relative_error

KINDS = [
    (None, 0),
    *(("int4", group) for group in (0, 32, 64, 128)),
    *(("fp4", group) for group in (16, 32)),
    *(("fp8", group) for group in (0, 128)),
]

needs_hopper = pytest.mark.skipif(
    not GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs an H100 or an H200"
)


@needs_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("codes", "group"), KINDS)
def test_products_match(codes, group, dtype):
    torch.manual_seed(0)
    tolerance = 8e-2 if codes == "fp8" else TOLERANCE[dtype]  # FP8 activations
    # A tile that is partly outside, one step, many laps of the stages, and more tiles than fit.
    for outputs, inputs in ((200, 1152), (8, 128), (1024, 14336), (40960, 384)):
        linear = stacked(1, outputs, inputs, dtype, codes, group)
        linear = linear._replace(bias=random(outputs, dtype=dtype) / 4)
        norm = Norm(random(inputs, dtype=dtype), 1e-5)
        counts = [2, 8, 9, 31, 64, 100] if codes else [2, 8, 9, 31]
        if codes in ("int4", "fp4") or 0 < group < inputs:
            counts += [129, 300]  # These take several tiles of tokens.
        for tokens in counts:
            x, residual = random(tokens, inputs, dtype=dtype), random(tokens, outputs, dtype=dtype)
            assert hopper_product.layout_for(x, linear)
            for arguments in ((norm, False), (norm, True), (None, False, residual)):
                expected, got = (
                    ops.project(x, linear, *arguments[:2], *map(torch.clone, arguments[2:]))
                    for ops in (TorchOps(), TritonOps())
                )
                assert got.shape == expected.shape and relative_error(got, expected) < tolerance


@pytest.mark.parametrize(
    ("chip", "tokens", "outputs", "inputs", "codes", "group"),
    [
        ("A100", 8, 64, 256, None, 0),
        ("H100", 300, 64, 256, None, 0),
        ("H100", 0, 64, 256, None, 0),
        ("H100", 8, 64, 0, None, 0),
        ("H100", 8, 60, 256, None, 0),
        ("H100", 8, 64, 200, None, 0),
        ("H100", 8, 64, 256, "int8", 128),
        ("H100", 8, 64, 256, "int4", 16),
        ("H100", 8, 64, 192, "fp8", 0),
    ],
)
def test_what_does_not_suit_is_left_to_other_kernels(
    monkeypatch, chip, tokens, outputs, inputs, codes, group
):
    def layout(chip, tokens, outputs, inputs, *packing):
        monkeypatch.setattr(hopper_product, "chip", lambda device: CHIPS[chip])
        linear = stacked(1, outputs, inputs, torch.float16, *packing)
        return hopper_product.layout_for(random(tokens, inputs, dtype=torch.float16), linear)

    assert layout("H100", 8, 64, 256)
    assert layout(chip, tokens, outputs, inputs, codes, group) is None
