"""Compiling a rank's Triton kernels side by side, where its first step would take them in turn.

This only saves time. A kernel that is missed here, or fails, is met again in the warm-up steps.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from contracts.engine import RankSetup
from gpu_ops.selection import ops_for
from modeling.decoder import Layer, output_head
from modeling.weights import weight_table


@contextmanager
def precompiling(setup: RankSetup, weights: dict[str, Tensor]) -> Iterator[None]:
    jobs = first_uses(setup, weights) if setup.device.ampere_or_later else []
    with ThreadPoolExecutor(len(jobs) or 1, "compile") as threads:
        for job in jobs:
            threads.submit(job)
        yield


def first_uses(setup: RankSetup, weights: dict[str, Tensor]) -> list[Callable[[], object]]:
    """None reaches another rank, or cuBLAS, which would keep a workspace for each thread."""
    model, shard, ops = setup.model, setup.shard, ops_for(setup.device)
    table = weight_table(model, shard)
    layer = Layer(model, shard.layers[0], table, weights)
    norm = layer.mlp_norm

    def zeros(*shape: int, dtype: str = setup.dtype) -> Tensor:
        return norm.gain.new_zeros(shape, dtype=getattr(torch, dtype))

    heads, kv_heads, size = len(shard.heads), len(shard.kv_heads), model.head_size
    hidden, inner = zeros(1, model.hidden), zeros(1, len(shard.inner))
    pool = zeros(1, setup.settings.block_size, kv_heads, size, dtype=setup.kv_dtype)
    rope = zeros(1, size // 2, 2, dtype="float32"), zeros(1, 4, dtype="int32")[:, 2], pool, pool
    options = layer.qk_norms, layer.kv_scales, model.paired_rope
    jobs: list[Callable[[], object]] = [
        lambda: ops.normalize(hidden, norm),
        lambda: ops.gate(inner.repeat(1, 2)),
        lambda: ops.rotate_and_store(zeros(1, (heads + 2 * kv_heads) * size), *rope, *options),
    ]
    if model.quantization is None:
        jobs += [
            lambda: ops.project(hidden, layer.qkv, norm),
            lambda: ops.project_onto(hidden, zeros(1, heads * size), layer.out),
            lambda: ops.project_gated(hidden, layer.gate_up, norm),
            lambda: ops.project_onto(hidden, inner, layer.down),
        ]
        if shard.last_stage:
            jobs.append(lambda: ops.project(hidden, output_head(model, table, weights), norm))
    if shard.last_stage and shard.lane == 0:
        filters, floors = zeros(1, 4, dtype="float32"), zeros(1, dtype="float32")
        draws = floors, floors, zeros(1, 2, dtype="int32")
        for logits in (zeros(1, model.vocab), zeros(1, model.vocab, dtype="float32")):
            jobs.append(partial(ops.logit_floors, logits, filters))
            jobs.append(partial(ops.sample, logits, *draws))
    return jobs
