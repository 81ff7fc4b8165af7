"""Calls that launch every Triton kernel, with each tiling that a chip may choose for it.

A new kernel needs a line in `CALLS`. Nothing is run, so only shapes and types matter.
"""

from functools import partial

import torch

from attention.interface import AttentionSetup
from attention.loading import attention_error
from attention.long_context.triton_parts import TritonParts
from attention.triton_backend import TritonAttention
from contracts.router_config import Routing
from gpu_ops.kernels import quantized_matmul
from gpu_ops.kernels.attention.tilings import MANY_ROWS
from gpu_ops.kernels.experts import grouped
from gpu_ops.torch_ops import LatentForm, Linear, Norm
from gpu_ops.triton_ops import TritonOps
from tests.attention.test_long_context import Case
from tests.gpu_ops.random_experts import as_gemma4, as_gpt_oss, random_layer
from tests.gpu_ops.test_delta_rule import Case as DeltaRuleCase
from tests.gpu_ops.test_lora import random_lora
from tests.gpu_ops.test_packed import random_linear

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
OPS, NORM = TritonOps(), Norm(torch.ones(4096, dtype=BF16), 1e-5)


def attention(head_size, kv_dtype, paddings, kv_heads=8, group=4, dtype=BF16, **features):
    shape, cpu = (group * kv_heads, kv_heads, head_size), torch.device("cpu")
    setup = AttentionSetup(*shape, 16, dtype, kv_dtype, cpu, 8, 4096, 128, {0}, **features)
    for padding in paddings:
        attention_error(TritonAttention(setup), [(5, 1), (0, 9)], padding=padding)


latent_attention = partial(attention, 576, paddings=[0], kv_heads=1, latent_values=512)


def long_context(kv_dtype):
    case = Case(kv_dtype, 128, BF16)
    for sparse in (False, True):
        case.layer(TritonParts, sparse).attend(0, case.queries, *case.pool, case.queries.clone())


def packed_products(codes, group, token_counts):
    linear = random_linear(codes, group, 64, 4096, BF16)
    for tokens in token_counts:
        OPS.project(NORM.gain.repeat(tokens, 1), linear, NORM)


def plain_products():
    linear = Linear(torch.zeros(64, 4096, dtype=BF16), successor=NORM.gain)
    for x in (NORM.gain[None], NORM.gain.repeat(2, 1)):
        OPS.project_gated(x, linear, NORM)
        OPS.project_onto(x[:, :64].clone(), x, linear)


def experts(token_counts, *packing, dtype=BF16, kind=None):
    """With 16 experts and 8 for a token, 2, 17 and 113 tokens each have a tiling of their own."""
    routing = Routing(16, 8, "sigmoid", groups=4, top_groups=3)
    layer = random_layer(routing, 512, 768, dtype, packing=packing)
    layer = kind(*layer) if kind else layer
    for tokens in token_counts:
        OPS.mix_experts(layer[0].gain.repeat(tokens, 1), *layer)


def experts_in_act_order():
    order = torch.zeros(2, 4096, dtype=torch.int32)
    grouped._in_act_order(NORM.gain[None], order, topk_ids=order[:1, :2])


def cache_writes():
    pool, norms = torch.zeros(2, 16, 8, 128, dtype=FP8), (Norm(NORM.gain[:128], 1e-5),) * 2
    slot_mapping, qkv = torch.zeros(1, dtype=torch.int32), torch.zeros(1, 6144, dtype=BF16)
    OPS.rotate_and_store(
        qkv, torch.zeros(1, 64, 2), slot_mapping, pool, pool, norms, torch.ones(2, 8)
    )
    OPS.checksums(torch.zeros(2, 2, 8192, dtype=torch.int32), slot_mapping.long())
    numbers = torch.zeros(2, 2, dtype=torch.int64)
    OPS.copy_blocks(torch.zeros(2, 2, 8192, dtype=torch.int32), numbers, numbers)


def latents(tokens, dtype=BF16):
    up, pool = torch.zeros(20, 448, 512, dtype=dtype), torch.zeros(2, 16, 1, 576, dtype=FP8)
    norm = Norm(up[0, 0], 1e-6)
    form = LatentForm(norm, up[:, :192], up[:, 192:], True, 1.5, kv_scale=torch.ones(1))
    queries, slot_mapping = up.new_zeros(tokens, 20, 256), torch.zeros(tokens, dtype=torch.int32)
    rotations = torch.zeros(tokens, 32, 2)
    OPS.absorb_and_store(queries, up.new_zeros(tokens, 576), rotations, slot_mapping, pool, form)
    OPS.expand_values(up.new_zeros(tokens, 20, 512), form)


def gemma_norms_and_cap():
    x = NORM.gain[None].clone()
    OPS.add_normalized(x, [(x, NORM), (x, NORM)], NORM, NORM.gain)
    OPS.soft_cap(x, 30.0)


def delta_rule(dtype):
    DeltaRuleCase(dtype, size=128, page_words=8192).run(OPS, [(5, 1), (0, 9)])


def gates():
    values = torch.zeros(1, 512, dtype=BF16)
    OPS.sigmoid_gate(values, values)
    OPS.gate_rows(values, NORM.gain[None], NORM, NORM.gain[None])


def adapters(rank, dtype=BF16):
    x = torch.zeros(1, 4096, dtype=dtype)
    for gated in (False, True):
        OPS.add_lora(x, x, random_lora([2048, 2048], 4096, rank, dtype, [0], x.device), gated)


def sampling():
    logits, keys = torch.zeros(1, 128256, dtype=BF16), torch.zeros(1, 2, dtype=torch.int32)
    OPS.sample(logits, torch.ones(1), OPS.logit_floors(logits, torch.ones(1, 4)), keys)
    OPS.penalize(logits.float(), keys.long(), logits.short(), torch.ones(1, 3))
    OPS.mask(logits.float(), torch.zeros(1, dtype=torch.int64), keys)


# The largest tiling of each kernel, which is the one that comes nearest to a chip's limits.
CALLS = {
    "attention": partial(attention, 128, BF16, [MANY_ROWS]),
    "attention, one KV head": partial(attention, 128, BF16, [0], kv_heads=1),
    "long context": partial(long_context, BF16),
    "int4": partial(packed_products, "int4", 128, [300]),
    "int8": partial(packed_products, "int8", 32, [300]),
    "FP8 by row": partial(packed_products, "fp8", 0, [1100]),
    "plain products": plain_products,
    "experts": partial(experts, [1, 113]),
    "experts in act order": experts_in_act_order,
    "cache writes": cache_writes,
    "latents": partial(latents, 64),
    "Gemma's norms and cap": gemma_norms_and_cap,
    "delta rule": partial(delta_rule, BF16),
    "gates": gates,
    "adapters": partial(adapters, 16),
    "sampling": sampling,
}
# The other tilings and types. They take twice as long again, so the tests make them only if asked.
FURTHER_CALLS = {
    "attention, few rows": partial(attention, 128, BF16, [0, 40]),
    "attention, FP8 cache": partial(attention, 128, FP8, [0, MANY_ROWS]),
    "attention, four KV heads": partial(attention, 128, FP8, [0], kv_heads=4),
    "attention, sinks": partial(attention, 64, BF16, [0, MANY_ROWS], group=8, sinks=True),
    "attention, heads of 256": partial(attention, 256, BF16, [0, 40], kv_heads=4),
    "attention, heads of 256, FP8 cache": partial(attention, 256, FP8, [0], group=2),
    "attention, heads of 512": partial(attention, 512, BF16, [0], kv_heads=2, group=8),
    "attention, heads of 512, FP8 cache": partial(attention, 512, FP8, [0], kv_heads=2, group=8),
    "attention, float32": partial(attention, 512, torch.float32, [0], 2, dtype=torch.float32),
    "latent attention, 20 heads": partial(latent_attention, BF16, group=20),
    "latent attention, 128 heads": partial(latent_attention, BF16, group=128),
    "latent attention, FP8 cache": partial(latent_attention, FP8, group=128),
    "long context, FP8 cache": partial(long_context, FP8),
    "adapters, rank 128": partial(adapters, 128),
    "adapters, rank 512": partial(adapters, 512),
    "adapters, float32": partial(adapters, 16, torch.float32),
    "latents, few tokens": partial(latents, 1),
    "latents, float32": partial(latents, 1, torch.float32),
    "int4, few tokens": partial(packed_products, "int4", 128, quantized_matmul.WARM_UP_ROWS),
    "int8, few tokens": partial(packed_products, "int8", 32, quantized_matmul.WARM_UP_ROWS),
    "FP8 by row, few tokens": partial(packed_products, "fp8", 0, quantized_matmul.WARM_UP_ROWS),
    "NVFP4": partial(packed_products, "fp4", 16, [300]),
    "FP8 by block": partial(packed_products, "fp8", 128, quantized_matmul.WARM_UP_ROWS),
    "delta rule, float32": partial(delta_rule, torch.float32),
    "experts, few tokens": partial(experts, [2, 17]),
    "experts, float32": partial(experts, [1, 2], dtype=torch.float32),
    "experts, int4": partial(experts, [1, 2, 113], "int4", 128),
    "experts, MXFP4": partial(experts, [2, 113], "fp4", 32, kind=as_gpt_oss),
    "experts, Gemma 4": partial(experts, [1, 113], kind=as_gemma4),
    "experts, gpt-oss": partial(experts, [1, 113], kind=as_gpt_oss),
    "experts, int8": partial(experts, [1, 2, 113], "int8", 32),
    "experts, FP8 by row": partial(experts, [1, 2, 17, 113], "fp8", 0),
    "experts, FP8 by block": partial(experts, [1, 2, 113], "fp8", 128),
}
ALL_CALLS = CALLS | FURTHER_CALLS
