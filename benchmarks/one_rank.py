"""Time one stream's decode step on one rank of a model, with collectives that do nothing.

    python -m benchmarks.one_rank qwen-72b --tp 8 --contexts 1024 32000 [--profile]

It needs one GPU, whatever the size of the group. The time is the device's, for the embedding, the
layers and the logits, replayed as a CUDA graph. A real group adds its collectives to that.
"""

import argparse
import json
import tempfile
from array import array
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu_timing import DEVICE, random, seconds
from benchmarks.shapes import SHAPES
from contracts.arithmetic import ceil_div
from contracts.hardware import DTYPE_BYTES
from contracts.settings import parse_settings
from execution.memory.integrity import SealedPool
from execution.memory.regions import Region
from execution.memory.store import RankStore
from execution.runner import Runner
from execution.startup.assignment import plan_ranks
from execution.startup.devices import describe_device
from execution.startup.warmup import made_up_plan
from kv.blocks import SCRATCH_BLOCK
from modeling.checkpoint.files import read_model_spec
from modeling.parallel.collectives import Collectives


class NoCollectives(Collectives):
    """The rank computes its own share, and hears from no other."""

    def sum(self, partial):
        return partial

    def join_columns(self, part, widths):
        return part


def last_rank(config, tp_size, context):
    """Where a split is uneven, the last rank has a larger share, and sets the group's pace."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        options = {"load_format": "dummy", "max_model_len": context}
        settings = parse_settings({"model": folder, "tensor_parallel_size": tp_size} | options)
        model = read_model_spec(settings)
    return plan_ranks(settings, model, [describe_device(DEVICE.type)] * tp_size)[-1]


class OneRank:
    """A runner with random weights, and one request whose random KV is in scattered blocks."""

    def __init__(self, setup):
        self._setup, self._store = setup, RankStore(setup)
        self._store.load_weights()
        collectives = NoCollectives(setup.shard)
        self.runner = Runner(
            setup, self._store.weights.tensors, setup.backends, collectives, DEVICE
        )
        paged = ceil_div(setup.context, setup.settings.block_size)
        counts = [getattr(kind, "blocks", paged) for kind in setup.cache_groups]
        self._pool = Region.allocate(setup.pool_layout.tensors(sum(counts)), DEVICE)
        self.runner.pool = SealedPool(self._pool.tensors, self.runner.ops)
        self.runner.pool.pages.normal_()
        # The block table is given once, as entries of (cache group, slot, index, block).
        self._new_blocks = array("i")
        blocks = iter(SCRATCH_BLOCK + 1 + np.random.default_rng(0).permutation(sum(counts)))
        for group, count in enumerate(counts):
            for index in range(count):
                self._new_blocks.extend([group, 0, index, next(blocks)])

    def prepare(self, context):
        """Make `step` decode the last of `context` tokens."""
        plan = made_up_plan(self.runner, [(context - 1, 1)])
        plan.new_blocks, self._new_blocks = self._new_blocks, array("i")
        self.runner.prepare(plan, 1)

    def step(self):
        return self.runner.decoder.logits(self.runner.run_layers(1))

    def bytes_read(self, context):
        """The least that a step can read: the KV, and the weights that its token goes through."""
        setup = self._setup
        sizes = {name: shape.nbytes for name, shape in setup.weight_shapes.items()}
        if not setup.model.head.tied:
            del sizes["embedding"]
        total = 0
        for name, nbytes in sizes.items():
            if ".experts." in name:
                routing = setup.model.layers[-1].feed_forwards[-1].routing
                nbytes *= routing.top_k / routing.experts
            total += nbytes
        for mixer in (layer.mixer for layer in setup.model.layers_of(setup.shard)):
            tokens = min(context, getattr(mixer, "window", 0) or context)
            elements = sum(heads * size for heads, size in mixer.token_shapes(setup.shard))
            total += tokens * elements * DTYPE_BYTES[setup.kv_dtype]
        return total


def print_profile(step):
    """Kernels overlap, so each is charged the time from the end of the one before to its own."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile(suffix=".json") as trace:
        profile.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    microseconds, calls = Counter(), Counter()
    previous_end = min(kernel["ts"] for kernel in kernels)
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"] + kernel["dur"]):
        label, end = f"{kernel['name'][:48]} {kernel['args']['grid']}", kernel["ts"] + kernel["dur"]
        microseconds[label] += end - previous_end
        calls[label] += 1
        previous_end = end
    for label, total in microseconds.most_common():
        print(f"  {label:68} {calls[label]:4} x {total / calls[label]:7.1f} us = {total:7.0f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--tp", type=int, default=1, help="the tensor-parallel size")
    parser.add_argument("--contexts", type=int, nargs="+", default=[1024, 32000])
    parser.add_argument("--layers", type=int, help="run only this many")
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    args = parser.parse_args()
    config = SHAPES[args.shape] | ({"num_hidden_layers": args.layers} if args.layers else {})
    memory = random(2**30)
    bandwidth = memory.nbytes / seconds(memory.sum)
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e12:.2f} TB/s")
    rank = OneRank(last_rank(config, args.tp, max(args.contexts)))
    for context in args.contexts:
        rank.prepare(context)
        time, nbytes = seconds(rank.step, repeats=21), rank.bytes_read(context)
        print(
            f"{args.shape}, one rank of {args.tp}, context {context}: {time * 1e3:.3f} ms for "
            f"{nbytes / 1e9:.2f} GB, {nbytes / time / bandwidth:.1%} of bandwidth"
        )
        if args.profile:
            print_profile(rank.step)


if __name__ == "__main__":
    main()
