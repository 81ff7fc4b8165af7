"""Random operands on the GPU, and the time that work on them takes."""

import statistics

import torch

from gpu_ops.torch_ops import Linear
from gpu_ops.weight_layout import FP4_UNIT_SCALE, Packing

DEVICE, DTYPE = torch.device("cuda:0"), torch.bfloat16


def random(*shape):
    return torch.randn(*shape, device=DEVICE, dtype=DTYPE)


def random_linear(outputs, inputs, kind):
    """FP8 has a scale for each row, "block fp8" and int4 for every 128 inputs, MXFP4 every 32."""
    if kind == "bfloat16":
        return Linear(random(outputs, inputs).div_(64))
    if kind == "mxfp4":
        weight = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=DEVICE)
        factors = weight.new_full((inputs // 128, outputs, 4), FP4_UNIT_SCALE)
        scales = torch.rand(outputs, device=DEVICE) / 256
        return Linear(weight, None, Packing("fp4", inputs, 32, factors, None, scales))
    group = inputs if kind == "fp8" else 128
    if kind == "int4":
        codes, width, factors = "int4", inputs // 2, random(inputs // group, outputs, 2)
    else:
        codes, width, factors = "fp8", inputs, random(inputs // group, outputs, 1).float()
    weight = torch.randint(127, (outputs, width), dtype=torch.uint8, device=DEVICE)
    return Linear(weight, None, Packing(codes, inputs, group, factors / 4096))


def seconds(work, graph=True, repeats=7):
    """The median time of `work`."""
    work()
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            work()
        work = captured.replay
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    work()
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000
