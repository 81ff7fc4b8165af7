"""The operations for any GPU: torch's, with CUDA C for packed weights."""

import torch
from torch import Tensor

from gpu_ops.cuda import packed
from gpu_ops.packing import Packing
from gpu_ops.torch_ops import Linear, Norm, TorchOps


class CudaOps(TorchOps):
    """A few tokens multiply the codes directly. More go to tensor cores, with unpacked weights."""

    few_tokens = 24

    def warm_up_rows(self, quantized: bool) -> tuple[int, ...]:
        return (3,) if quantized else ()

    def product(
        self, x: Tensor, linear: Linear, norm: Norm | None, gated: bool, onto: Tensor | None
    ) -> Tensor:
        if linear.packing and len(x) <= self.few_tokens and packed.suits(linear.packing, x.dtype):
            return packed.multiply(x, linear, norm, gated, onto)
        return super().product(x, linear, norm, gated, onto)

    def dequantize(self, weight: Tensor, packing: Packing, dtype: torch.dtype) -> Tensor:
        if packed.suits(packing, dtype):
            return packed.dequantize(weight, packing, dtype)
        return super().dequantize(weight, packing, dtype)
