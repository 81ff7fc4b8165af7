"""Compile every Triton kernel for a GPU that isn't here:  python -m ... CAPABILITY SHARED_BYTES

Run in a process of its own, since the other tests put Triton in its interpreter.
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from gpu_ops.kernels import launch

capability, shared_bytes = map(int, sys.argv[1:])
launch.chip = lambda device: launch.Chip(100, shared_bytes, capability >= 90, capability >= 89)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
)
run = triton.JITFunction.run


def compile_only(self, *args, grid, warmup, **options):
    kernel = run(self, *args, grid=grid, warmup=True, **options)
    assert kernel.metadata.shared <= shared_bytes, (kernel.name, kernel.metadata.shared)
    print(kernel.name, kernel.metadata.shared)


def main():
    from attention.interface import AttentionSetup
    from attention.loading import attention_error, load_backend
    from attention.long_context.triton_parts import TritonParts
    from gpu_ops.torch_ops import Linear, Norm
    from gpu_ops.triton_ops import TritonOps
    from tests.attention.test_long_context import Case
    from tests.gpu_ops.test_packed import random_linear

    triton.JITFunction.run = compile_only
    ops, dtype = TritonOps(), torch.bfloat16
    for kv_dtype, counts in ((dtype, (9, 40, 2048)), (torch.float8_e4m3fn, (9,))):
        setup = AttentionSetup(
            32, 8, 128, 16, dtype, kv_dtype, torch.device("cpu"), 8, 4096, 128, {0}
        )
        for count in counts:
            attention_error(load_backend("triton", setup), [(5, 1), (0, count)])
    case = Case(torch.float8_e4m3fn, 128, dtype)
    for sparse in (False, True):
        case.layer(TritonParts, sparse).attend(0, case.queries, *case.pool, case.queries.clone())
    norm = Norm(torch.ones(4096, dtype=dtype), 1e-5)
    linear = Linear(torch.zeros(64, 4096, dtype=dtype), successor=norm.gain)
    for x in (norm.gain[None], norm.gain.repeat(2, 1)):
        ops.project_gated(x, linear, norm)
        ops.project_onto(x[:, :64].clone(), x, linear)
    for codes, group, tokens in (("int4", 128, 300), ("int8", 32, 300), ("fp8", 128, 300)):
        linear = random_linear(codes, group, 64, 4096, dtype)
        ops.project(norm.gain.repeat(tokens, 1), linear, norm)
    pool, head_norm = torch.zeros(2, 16, 8, 128, dtype=dtype), Norm(norm.gain[:128], 1e-5)
    places, qkv = torch.zeros(1, dtype=torch.int32), torch.zeros(1, 6144, dtype=dtype)
    pool, norms = pool.to(torch.float8_e4m3fn), (head_norm, head_norm)
    ops.rotate_and_store(qkv, torch.zeros(1, 64, 2), places, pool, pool, norms, torch.ones(2, 8))
    logits, keys = torch.zeros(1, 128256, dtype=dtype), torch.from_numpy(np.zeros((1, 2), np.int32))
    ops.sample(logits, torch.ones(1), ops.logit_floors(logits, torch.ones(1, 4)), keys)
    ops.penalize(logits.float(), keys.long(), logits.short(), torch.ones(1, 3))
    ops.mask(logits.float(), places.long(), keys)
    ops.checksums(torch.zeros(2, 2, 8192, dtype=torch.int32), places.long())


main()
