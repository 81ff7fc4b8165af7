"""Time what eight adapters add to one layer's four products, at Llama-3.1-8B's shape.

python -m benchmarks.lora_kernels [--rank 16]
"""

import argparse

import numpy as np
import torch

from benchmarks.gpu_timing import DEVICE, random, random_linear, seconds
from contracts.steps import NO_ADAPTER
from gpu_ops.lora import Lora, LoraBatch
from gpu_ops.torch_ops import Norm
from gpu_ops.triton_ops import TritonOps

ADAPTERS, HIDDEN, INTERMEDIATE = 8, 4096, 14336
LAYERS = 6  # with weights of their own, so that none is found in the L2 cache
# Each step's chunks. They take the adapters in turn.
STEPS = {
    "1 decode": [1],
    "64 decodes": [1] * 64,
    "64 decodes and 448 of a prompt": [1] * 64 + [448],
    "4 prompts of 1,024": [1024] * 4,
}


class Layers:
    def __init__(self, rank):
        self.batch = LoraBatch(ADAPTERS, max(map(sum, STEPS.values())), DEVICE)
        self._ops, self._norm = TritonOps(), Norm(random(HIDDEN), 1e-5)
        shapes = [([HIDDEN, 1024, 1024], HIDDEN), ([HIDDEN], HIDDEN)]
        shapes += [([INTERMEDIATE] * 2, HIDDEN), ([HIDDEN], INTERMEDIATE)]
        self._layers = [[self._linear(*shape, rank) for shape in shapes] for _ in range(LAYERS)]

    def _linear(self, widths, inputs, rank):
        a, b = random(ADAPTERS, len(widths) * rank, inputs), random(ADAPTERS, rank, sum(widths))
        numbers = torch.tensor(np.repeat(range(len(widths)), widths), device=DEVICE).int()
        lora = Lora(a / 64, b / 64, widths, numbers, self.batch)
        return random_linear(sum(widths), inputs, "bfloat16")._replace(lora=lora)

    def work(self, counts, adapted):
        slots = np.arange(len(counts)) % ADAPTERS if adapted else np.full(len(counts), NO_ADAPTER)
        self.batch.prepare(slots, np.array(counts), sum(counts))
        ops, x, attended = self._ops, random(sum(counts), HIDDEN), random(sum(counts), HIDDEN)

        def run():
            for qkv, out, gate_up, down in self._layers:
                ops.project(x, qkv, self._norm)
                ops.project_onto(x, attended, out)
                ops.project_onto(x, ops.project_gated(x, gate_up, self._norm), down)

        return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank", type=int, default=16)
    layers = Layers(parser.parse_args().rank)
    for name, counts in STEPS.items():
        base, adapted = (seconds(layers.work(counts, on)) / LAYERS * 1e6 for on in (False, True))
        print(f"{name:32} {base:7.0f} us, and {adapted - base:5.1f} more with adapters")
