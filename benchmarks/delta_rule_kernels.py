"""Time a Gated DeltaNet layer on the GPU, from its convolution to its norm.

    python -m benchmarks.delta_rule_kernels [--heads 48]

The sizes are those of Qwen3.5-9B. Each state's blocks are scattered over the pool.
"""

import argparse

import numpy as np
import torch

from benchmarks.gpu_timing import DEVICE, DTYPE, random, seconds
from contracts.arithmetic import ceil_div
from gpu_ops.recurrence.delta_rule import DeltaRule
from gpu_ops.recurrence.step import RecurrentStep, build_worklist, tile_tokens
from gpu_ops.triton_ops import TritonOps

KEY_HEADS, SIZE, WIDTH = 16, 128, 4
BLOCK_PAGES, PAGE_WORDS = 16, 8192


class Step:
    """Chunks of these `counts`, in enough layers that no state stays in the L2 cache."""

    def __init__(self, counts, heads=32):
        counts, channels = np.array(counts), (2 * KEY_HEADS + heads) * SIZE
        layers = 4 if counts.sum() >= 64 else 48
        vectors = random(heads).float(), random(heads).float() - 4, random(SIZE)
        first = DeltaRule(KEY_HEADS, SIZE, random(WIDTH, channels), *vectors, 1e-6, 0)
        self.layers = [first._replace(first_word=n * len(first.words)) for n in range(layers)]
        self.state_bytes = 2 * 4 * first.matrix_words * len(counts)  # read and written, by a layer
        blocks = ceil_div(self.layers[-1].words.stop, BLOCK_PAGES * PAGE_WORDS)
        tables = 1 + torch.randperm(len(counts) * blocks, device=DEVICE).view(-1, blocks).int()
        # A table's width is compiled in, as the context sets it for a server.
        tables = torch.nn.functional.pad(tables, (0, 1024 - blocks))
        self._pages = torch.zeros(BLOCK_PAGES, 1 + len(counts) * blocks, PAGE_WORDS, device=DEVICE)
        decodes, starts = int((counts == 1).sum()), np.full(len(counts), 1000)
        work = build_worklist(np.arange(len(counts)), starts, counts, decodes, tile_tokens(DTYPE))
        work = torch.tensor(work, device=DEVICE)
        self._step = RecurrentStep(decodes, counts[decodes:].tolist(), work, tables)
        projected = random(counts.sum(), channels + heads * (SIZE + 2))
        self._inputs = projected.tensor_split([-2 * heads], dim=1)

    def run(self):
        for layer in self.layers:
            TritonOps().delta_rule(*self._inputs, layer, self._step, self._pages)

    def layer_seconds(self):
        return seconds(self.run) / len(self.layers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=32, help="of values")
    heads = parser.parse_args().heads
    print(torch.cuda.get_device_name())
    for streams in (1, 4, 16, 64, 256):
        step = Step([1] * streams, heads)
        time = step.layer_seconds()
        print(
            f"{streams:5} decodes: {time * 1e6:6.1f} us, {step.state_bytes / time / 1e12:.2f} TB/s"
        )
    for counts in ([512], [2048], [8192], [1024] * 8):
        time = Step(counts, heads).layer_seconds()
        each = time / sum(counts) * 1e9
        print(f"{len(counts)} x {counts[0]:4} tokens: {time * 1e6:6.1f} us, {each:.0f} ns a token")


if __name__ == "__main__":
    main()
