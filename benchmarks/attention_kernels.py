"""Real models' attention layers on random pages, for `benchmarks.kernels` to time."""

import numpy as np
import torch

from attention.description import AttentionDescription
from attention.interface import AttentionBatch, AttentionSetup
from benchmarks.gpu_timing import DEVICE, DTYPE, random
from contracts.arithmetic import ceil_div

LAYERS = {
    "Llama-3.1-8B": AttentionDescription(32, 8, 128, 128),
    "Qwen3.5-9B": AttentionDescription(16, 4, 256, 256),
    "Qwen3.5-35B-A3B": AttentionDescription(16, 2, 256, 256),
    "gpt-oss, full": AttentionDescription(64, 8, 64, 64, sinks=True),
    "gpt-oss, window": AttentionDescription(64, 8, 64, 64, window=128, sinks=True),
    "Gemma-4-26B, full": AttentionDescription(16, 2, 512, 512),
    "Gemma-4-26B, window": AttentionDescription(16, 8, 256, 256, window=1024),
    "GLM-4.7-Flash": AttentionDescription(20, 1, 576, 512),
    "DeepSeek-V3": AttentionDescription(128, 1, 576, 512),
}
# Each chunk is (start, count).
DECODES = {
    "64 x 1152": [(1024 + 4 * n, 1) for n in range(64)],
    "256 x 192": [(128 + n // 2, 1) for n in range(256)],
    "1 x 1k": [(1000, 1)],
    "1 x 32k": [(32000, 1)],
}
PREFILLS = {"4k": [(0, 4096)], "8k after 24k": [(24000, 8192)]}

_BLOCK_SIZE, _TABLE_WIDTH = 16, 2048
_BEYOND_L2_BYTES = 2**28  # Copies of the pages fill this much, so that none is found in the cache.
_MOST_COPIES = 64


def setup_for(layer, kv_dtype=DTYPE):
    heads = layer.heads, layer.kv_heads, layer.head_size
    limits = 256, 8192, _TABLE_WIDTH, frozenset([layer.window])
    latent_values = layer.value_size if layer.latent else 0
    return AttentionSetup(
        *heads, _BLOCK_SIZE, DTYPE, kv_dtype, DEVICE, *limits, latent_values, layer.sinks
    )


def prepared_layers(backend, layer, chunks):
    """A function that runs several layers of a step, and how many it runs."""
    starts, counts = np.array(chunks).T
    width = ceil_div((starts + counts).max(), _BLOCK_SIZE)
    tables = np.zeros((len(chunks), _TABLE_WIDTH), np.int32)
    tables[:, :width] = np.random.permutation(len(chunks) * width).reshape(-1, width)
    decodes, rows = int((counts == 1).sum()), int(counts.sum())
    copies = min(ceil_div(_BEYOND_L2_BYTES, kv_bytes(layer, chunks)) + 1, _MOST_COPIES)
    pages = len(chunks) * width, _BLOCK_SIZE, layer.kv_heads, layer.head_size
    pools = random(copies if decodes else 2, 1 if layer.latent else 2, *pages)
    pools = list(pools.to(backend.setup.kv_dtype))
    if decodes:
        pools *= ceil_div(16, len(pools))
    queries = random(rows, layer.heads + 2 * layer.kv_heads, layer.head_size)[:, : layer.heads]
    sinks = random(layer.heads).float()
    slots, on_device = np.arange(len(chunks)), torch.tensor(tables, device=DEVICE)
    graphed = decodes == len(chunks) and "decode" in backend.graphs
    backend.prepare(
        AttentionBatch(slots, starts, counts, decodes, rows, tables, on_device, graphed)
    )

    def run():
        for pool in pools:
            operands = queries, pool[0], pool[-1, ..., : layer.value_size], layer.window
            if layer.sinks:
                backend.attend_with_sinks(*operands, sinks)
            else:
                backend.attend(*operands)

    return run, len(pools)


def kv_bytes(layer, chunks):
    """What a step reads of a 16-bit pool."""
    keys = sum(min(start, layer.window or start) + count for start, count in chunks)
    return keys * layer.kv_heads * layer.head_size * (2 if layer.latent else 4)


def operations(layer, chunks):
    seen = np.concatenate([np.arange(start, start + count) + 1 for start, count in chunks])
    pairs = int(seen.clip(max=layer.window or None).sum())
    return 2 * pairs * layer.heads * (layer.head_size + layer.value_size)
