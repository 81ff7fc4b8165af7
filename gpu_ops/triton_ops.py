"""The operations of a step as fused Triton kernels."""

from torch import Tensor

from gpu_ops.kernels import checksum, elementwise, matvec, rope, sampling, shaping
from gpu_ops.torch_ops import Linear, Norm, TorchOps


class TritonOps(TorchOps):
    """Several tokens' products go to cuBLAS. One token's are a kernel each, with all fused in."""

    normalize = staticmethod(elementwise.normalize)
    gate = staticmethod(elementwise.gate)
    rotate_and_store = staticmethod(rope.rotate_and_store)
    penalize = staticmethod(shaping.penalize)
    mask = staticmethod(shaping.mask)
    logit_floors = staticmethod(sampling.logit_floors)
    sample = staticmethod(sampling.sample)
    checksums = staticmethod(checksum.checksums)

    def project(self, x: Tensor, linear: Linear, norm: Norm | None = None) -> Tensor:
        if len(x) > 1:
            return super().project(x, linear, norm)
        return matvec.matvec(x, linear, norm=norm)

    def project_gated(self, x: Tensor, linear: Linear, norm: Norm) -> Tensor:
        if len(x) > 1:
            return super().project_gated(x, linear, norm)
        return matvec.matvec(x, linear, norm=norm, gated=True)

    def project_onto(self, residual: Tensor, x: Tensor, linear: Linear) -> None:
        if len(x) > 1:
            super().project_onto(residual, x, linear)
        else:
            matvec.matvec(x, linear, onto=residual)
