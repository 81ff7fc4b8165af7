"""Time one layer of Qwen2.5-7B-1M's prefill attention at 512k tokens: dense, then sparse.

    python -m benchmarks.sparse_prefill

Every sparse figure includes the selection. The *clustered* case then puts a stated pattern in
place of the selected diagonals: 64 evenly spaced bands that cover 15% of the keys. The *scattered*
case keeps what the selection finds in random data, with the most common published budget.
"""

import dataclasses

import numpy as np
import torch

from attention.interface import AttentionBatch
from attention.long_context.layer import LongContext
from attention.long_context.sizes import TILE, workspace_bytes
from attention.long_context.torch_parts import widened
from attention.long_context.triton_parts import TritonParts
from benchmarks.attention_kernels import LAYERS, setup_for
from benchmarks.gpu_timing import DEVICE, random, seconds
from contracts.dual_chunk_config import DualChunk, SparsePrefill

KEYS, HEADS, BUDGET = 2**19 + 2**14, 28, (1000, 6096)
BANDS, COVERED = 64, 0.15


def banded():
    width, diagonals = int(COVERED * KEYS / BANDS) - TILE, np.zeros((HEADS, KEYS), bool)
    for first in range(0, KEYS - width, KEYS // BANDS):
        diagonals[:, np.linspace(first, first + width, BUDGET[1] // BANDS).astype(int)] = True
    return torch.tensor(diagonals, device=DEVICE)


class Bench:
    def __init__(self, rows, kv_dtype):
        shape = {"heads": HEADS, "kv_heads": 4, "max_tokens": rows, "table_width": KEYS // 16}
        self.setup = dataclasses.replace(setup_for(LAYERS["Llama-3.1-8B"], kv_dtype), **shape)
        self.parts = TritonParts(self.setup, 253952)
        tables = np.random.permutation(KEYS // 16)[None].astype(np.int32)
        chunk = np.array([[0], [KEYS - rows], [rows]])
        self.batch = AttentionBatch(*chunk, 0, rows, tables, torch.tensor(tables, device=DEVICE))
        self.pool = random(2, KEYS // 16, 16, 4, 128).to(kv_dtype)
        self.queries = random(rows, HEADS, 128)

    def run(self, sparse, diagonals=None):
        """Seconds, and the share of the keys that a tile of queries visits."""
        prefill = SparsePrefill(((BUDGET,) * HEADS,), 0, 64) if sparse else None
        config = DualChunk(262144, 253952, 262144, prefill)
        frequencies = 1e7 ** -(torch.arange(64, device=DEVICE) / 64)
        layer = LongContext(config, self.setup, self.parts, frequencies, range(HEADS))
        select, used = layer.select, []

        def imposing(*arguments):
            columns, found, counts = select(*arguments)
            used[:] = [found if diagonals is None else diagonals]
            return columns, used[0], counts

        layer.select, out = imposing, torch.empty_like(self.queries)
        layer.prepare(self.batch, np.array([KEYS]))
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        time = seconds(lambda: layer.attend(0, self.queries, *self.pool, out), False, 1)
        reserved = workspace_bytes(HEADS, 128, len(out), KEYS, sparse)
        self.workspace_used = (torch.cuda.max_memory_allocated() - held) / reserved
        return time, widened(used[0]).sum().item() / HEADS / KEYS if sparse else 1


def main():
    for kv_dtype in (torch.bfloat16, torch.float8_e4m3fn):
        bench = Bench(rows := 16384, kv_dtype)
        cases = {"dense": (False,), "clustered": (True, banded()), "scattered": (True,)}
        times = {}
        for name, case in cases.items():
            times[name], share = bench.run(*case)
            rate = 4 * HEADS * 128 * rows * (KEYS - rows / 2) * share / times[name] / 1e12
            print(
                f"{kv_dtype} {name:10} {times[name] * 1e3:6.1f} ms, "
                f"{times['dense'] / times[name]:4.1f} x dense; visits {share:4.0%} at {rate:.0f} "
                f"TFLOP/s; {bench.workspace_used:.0%} of the reserved workspace"
            )


if __name__ == "__main__":
    main()
