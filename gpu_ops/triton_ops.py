"""The operations of a step as fused Triton kernels."""

import torch
from torch import Tensor

from gpu_ops.cuda.hopper import product as hopper_product
from gpu_ops.cuda.packed import suits
from gpu_ops.cuda_ops import CudaOps
from gpu_ops.experts import Experts, Router
from gpu_ops.kernels import (
    checksum,
    elementwise,
    filter_and_draw,
    kv_write,
    latent,
    lora,
    matvec,
    quantized_matmul,
    shaping,
)
from gpu_ops.kernels.chips import chip
from gpu_ops.kernels.delta_rule import decode, prompts, state
from gpu_ops.kernels.experts import grouped, one_token, tilings
from gpu_ops.lora import Lora
from gpu_ops.recurrence.delta_rule import DeltaRule
from gpu_ops.recurrence.step import RecurrentStep, as_words
from gpu_ops.torch_ops import Linear, Norm, ProjectKernel

# From here on, unpacking the weights for cuBLAS costs less than doing it in every tile.
_MANY_TOKENS = 1280
# From here on, torch's FP8 product is faster, unless a residual has to be added after it.
_MANY_FP8_TOKENS = 160
# Up to here a product leaves enough of the GPU idle for LoRA's first kernel to run beside it.
_FEW_LORA_TOKENS = 128


class TritonOps(CudaOps):
    """Many tokens' 16-bit products go to cuBLAS. One token's are a kernel each, all fused."""

    experts_fit_graphs = True
    few_tokens = 1

    normalize = staticmethod(elementwise.normalize)
    add_normalized = staticmethod(elementwise.add_normalized)
    soft_cap = staticmethod(elementwise.soft_cap)
    gate = staticmethod(elementwise.gate)
    sigmoid_gate = staticmethod(elementwise.sigmoid_gate)
    gate_rows = staticmethod(elementwise.gate_rows)
    add_lora = staticmethod(lora.add_lora)
    has_delta_rule_kernels = staticmethod(state.suits)
    rotate_and_store = staticmethod(kv_write.rotate_and_store)
    absorb_and_store = staticmethod(latent.absorb_and_store)
    expand_values = staticmethod(latent.expand_values)
    penalize = staticmethod(shaping.penalize)
    mask = staticmethod(shaping.mask)
    logit_floors = staticmethod(filter_and_draw.logit_floors)
    sample = staticmethod(filter_and_draw.sample)
    checksums = staticmethod(checksum.checksums)
    copy_blocks = staticmethod(checksum.copy_blocks)

    def warm_up_rows(self, quantized: bool) -> tuple[int, ...]:
        past_hoppers = [most + 1 for most in hopper_product.MOST_TOKENS.values()]
        thresholds = *past_hoppers, _MANY_FP8_TOKENS, _MANY_TOKENS
        return (*quantized_matmul.WARM_UP_ROWS, *thresholds) if quantized else ()

    def expert_warm_up_rows(self, router: Router, experts: Experts) -> tuple[int, ...]:
        return (1, *tilings.warm_up_rows(router.routing))

    def _mix_experts(
        self, x: Tensor, norm: Norm, router: Router, experts: Experts, onto: Tensor | None
    ) -> Tensor:
        if len(x) == 1 and one_token.suits(experts):
            return one_token.mix(x, norm, router, experts, onto)
        return grouped.mix(x, norm, router, experts, onto)

    def _project_adapted(
        self, x: Tensor, base: Linear, adapters: Lora, gated: bool, onto: Tensor | None
    ) -> Tensor:
        # Outside a graph, changing streams costs the host more than it saves.
        if len(x) <= _FEW_LORA_TOKENS and x.is_cuda and torch.cuda.is_current_stream_capturing():
            return lora.add_lora_beside(
                lambda: self.project(x, base, onto=onto), x, adapters, gated
            )
        return super()._project_adapted(x, base, adapters, gated, onto)

    def project_gated(
        self, x: Tensor, linear: Linear, norm: Norm | None = None, gelu: bool = False
    ) -> Tensor:
        if gelu and len(x) == 1 and linear.packing is None and not linear.active_lora:
            return matvec.matvec(x, linear, norm, gated=True, activation="gelu")
        return super().project_gated(x, linear, norm, gelu)

    def delta_rule(
        self, qkvz: Tensor, ba: Tensor, layer: DeltaRule, step: RecurrentStep, pages: Tensor
    ) -> Tensor:
        if not state.suits(layer.key_size, layer.value_size, len(layer.conv)):
            return super().delta_rule(qkvz, ba, layer, step, pages)
        out, pool = qkvz.new_empty(len(qkvz), layer.heads * layer.value_size), as_words(pages)
        decode.decode(qkvz, ba, layer, step, pool, out)
        if step.prompts:
            prompts.prefill(qkvz, ba, layer, step, pool, out)
        return out

    def choose_kernel(self, x: Tensor, linear: Linear) -> ProjectKernel | None:
        tokens, packing = len(x), linear.packing
        # One token has kernels of its own, with the norm fused in, but FP4's is slow to unpack.
        is_fp4 = packing is not None and packing.codes == "fp4"
        if (tokens > 1 or is_fp4) and hopper_product.layout_for(x, linear):
            return self._project_on_hopper
        if packing is None:
            return matvec.matvec if tokens == 1 else None
        if tokens <= self.few_tokens or not suits(packing, x.dtype):
            return super().choose_kernel(x, linear)
        if tokens < _MANY_TOKENS or quantized_matmul.multiplies_in_fp8(packing, x.device):
            return self._project_packed
        return None

    def _project_on_hopper(
        self, x: Tensor, linear: Linear, norm: Norm | None, gated: bool, onto: Tensor | None
    ) -> Tensor:
        layout, scales = hopper_product.layout_for(x, linear), None
        assert layout
        width = len(linear.weight) // 2 if gated else len(linear.weight)
        out = x.new_empty(len(x), width) if onto is None else onto
        if layout.kind.codes == "fp8":
            x, scales = elementwise.to_fp8(x, norm)
        elif norm:
            x = self.normalize(x, norm)
        hopper_product.multiply(
            x.contiguous(), linear, out, layout, gated, onto is not None, scales
        )
        return out

    def _project_packed(
        self, x: Tensor, linear: Linear, norm: Norm | None, gated: bool, onto: Tensor | None
    ) -> Tensor:
        tokens, packing, dtype, scales = len(x), linear.packing, x.dtype, None
        assert packing
        if quantized_matmul.multiplies_in_fp8(packing, x.device):
            x, scales = elementwise.to_fp8(x, norm)
        elif norm:
            x = self.normalize(x, norm)
        if scales is not None and onto is None and _suits_torch(x, linear, dtype):
            weight, by_output = linear.weight.view(x.dtype).T, packing.factors.view(1, -1)
            out = torch._scaled_mm(
                x, weight, scales, by_output, linear.bias, out_dtype=dtype, use_fast_accum=True
            )
        else:
            out = x.new_empty(tokens, len(linear.weight), dtype=dtype) if onto is None else onto
            quantized_matmul.multiply(x, linear, out, onto is not None, scales)
        return self.gate(out) if gated else out


def _suits_torch(x: Tensor, linear: Linear, dtype: torch.dtype) -> bool:
    assert linear.packing
    (tokens, inputs), (outputs, width) = x.shape, linear.weight.shape
    plain = len(linear.packing.factors) == 1 and width == inputs and outputs % 16 == 0
    hopper = chip(x.device).hopper_or_later
    return hopper and plain and dtype == torch.bfloat16 and tokens >= _MANY_FP8_TOKENS
