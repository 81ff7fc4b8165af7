"""Time the GPU kernels on real models' shapes, as a share of this GPU's measured ceilings.

python -m benchmarks.kernels [BACKEND ...]
"""

import sys

import torch

from attention.loading import layer_refusal, load_backend
from benchmarks import attention_kernels, expert_kernels
from benchmarks.gpu_timing import DTYPE, random, random_linear, seconds
from gpu_ops.torch_ops import Norm
from gpu_ops.triton_ops import TritonOps

TOKEN_COUNTS = (1, 16, 64, 512, 4096)
LAYERS = 4  # separate copies of the operands, so that none is found in the L2 cache
PRODUCTS = {
    "qkv": (6144, 4096),
    "out": (4096, 4096),
    "gate_up": (28672, 4096),
    "down": (4096, 14336),
}


def attention_seconds(name, layer, chunks, kv_dtype=DTYPE):
    backend = load_backend(name, attention_kernels.setup_for(layer, kv_dtype))
    run, layers = attention_kernels.prepared_layers(backend, layer, chunks)
    return seconds(run, backend.batch.graphed, 3) / layers


def copies(name, kind):
    """Enough of a matrix that none stays in the L2 cache."""
    count = LAYERS if kind == "bfloat16" else 4 * LAYERS
    return [random_linear(*PRODUCTS[name], kind) for _ in range(count)]


def product_seconds(name, rows, ops, linears):
    outputs, inputs = PRODUCTS[name]
    x, residual, norm = random(rows, inputs), random(rows, outputs), Norm(random(inputs), 1e-5)
    project = {
        "qkv": lambda linear: ops.project(x, linear, norm),
        "gate_up": lambda linear: ops.project_gated(x, linear, norm),
    }.get(name, lambda linear: ops.project_onto(residual, x, linear))
    return seconds(lambda: [project(linear) for linear in (linears * 4)[:16]]) / 16


class Report:
    def __init__(self):
        memory, square = random(2**30), random(8192, 8192)
        self.bandwidth = memory.nbytes / seconds(memory.sum)
        self.rate = 2 * 8192**3 / seconds(lambda: square @ square)
        ceilings = f"{self.bandwidth / 1e12:.2f} TB/s, {self.rate / 1e12:.0f} TFLOP/s"
        print(f"{torch.cuda.get_device_name()}: {ceilings}")

    def line(self, label, time, nbytes=0, operations=0):
        speed = f"{nbytes / time / 1e12:5.2f} TB/s"
        if operations:
            speed = f"{operations / time / 1e12:5.0f} TFLOP/s"
        share = max(nbytes / self.bandwidth, operations / self.rate) / time
        print(f"{label:56} {time * 1e6:9.1f} us {speed:14} {share:4.0%}", flush=True)

    def products(self):
        weights = sum(outputs * inputs for outputs, inputs in PRODUCTS.values())
        for kind in ("bfloat16", "fp8", "int4", "mxfp4"):
            layer = {name: copies(name, kind) for name in PRODUCTS}
            nbytes = sum(linears[0].weight.nbytes for linears in layer.values())
            for rows in TOKEN_COUNTS:
                time = sum(product_seconds(name, rows, TritonOps(), layer[name]) for name in layer)
                work = (0, 2 * weights * rows) if rows > 64 else (nbytes, 0)
                self.line(f"a layer's products, {kind}, {rows} tokens", time, *work)

    def experts(self, model, kind):
        shape = expert_kernels.SHAPES[model]
        layers = [expert_kernels.random_layer(shape, kind) for _ in range(expert_kernels.LAYERS)]
        for tokens in TOKEN_COUNTS:
            time, nbytes, operations = expert_kernels.measure(shape, layers, tokens)
            bound_by_memory = nbytes / self.bandwidth > operations / self.rate
            work = (nbytes, 0) if bound_by_memory else (0, operations)
            self.line(f"{model} experts, {kind}, {tokens} tokens", time, *work)

    def attention(self, name, model):
        layer = attention_kernels.LAYERS[model]
        if reason := layer_refusal(name, layer):
            print(f"{model}: {name} {reason}")
            return
        for label, chunks in attention_kernels.DECODES.items():
            nbytes = attention_kernels.kv_bytes(layer, chunks)
            time = attention_seconds(name, layer, chunks)
            self.line(f"{model}, {name} decode {label}", time, nbytes)
            if label == "64 x 1152":
                time = attention_seconds(name, layer, chunks, torch.float8_e4m3fn)
                self.line(f"{model}, {name} decode {label}, FP8", time, nbytes / 2)
        for label, chunks in attention_kernels.PREFILLS.items():
            operations = attention_kernels.operations(layer, chunks)
            time = attention_seconds(name, layer, chunks)
            self.line(f"{model}, {name} prefill {label}", time, operations=operations)


if __name__ == "__main__":
    report = Report()
    report.products()
    for kind in ("bfloat16", "fp8", "block fp8", "int4"):
        report.experts("Qwen3-30B-A3B", kind)
    report.experts("Mixtral-8x7B", "bfloat16")
    for name in sys.argv[1:] or ["triton"]:
        for model in attention_kernels.LAYERS:
            report.attention(name, model)
