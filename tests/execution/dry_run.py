"""Warm a rank up and serve on a GPU that isn't here, and print the kernels that came too late.

    python -m tests.execution.dry_run [--chips H100 ...] [--cases int4 ...] [--waves 200]

A launch goes as far as its compiler or driver, so the choices of kernel are the real ones, for a
real model's widths. No kernel runs, and nor does any large product.

It runs in a process of its own, since the other tests put Triton in its interpreter.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import random
import tempfile
from array import array
from collections import deque
from pathlib import Path
from unittest.mock import MagicMock

import torch
import triton
from torch.overrides import TorchFunctionMode

from attention import loading
from benchmarks.shapes import INT4, SHAPES, write_budgets
from contracts.hardware import GIB, Device
from contracts.requests import Adapter, Penalties, Sampling, Submission
from contracts.settings import parse_settings
from contracts.steps import StepCost
from execution.memory.integrity import SealedPool
from execution.memory.regions import Region
from execution.runner import Runner
from execution.startup import precompiling, warmup
from execution.startup.assignment import plan_ranks
from gpu_ops.cuda import nvrtc
from gpu_ops.kernels import chips
from kv.blocks import BlockPool
from modeling.checkpoint.files import read_model_spec
from modeling.parallel.collectives import Collectives
from scheduling.planner import Planner
from scheduling.timing import StepClock
from tests.gpu_ops.absent_chips import CHIPS
from tests.gpu_ops.compile_kernels import AbsentGpu

VOCAB, CONTEXT, BLOCKS = 1024, 8192, 8192
CPU = torch.device("cpu")


def shape(name, layers=2, **changes):
    return SHAPES[name] | {"num_hidden_layers": layers, "vocab_size": VOCAB} | changes


def drafting(method, **config):
    fixed = {"num_speculative_tokens_per_batch_size": [[1, 4, 4], [5, 64, 2]]}
    return {"speculative_config": {"method": method} | fixed | config}


LLAMA, EXPERTS = shape("llama-8b"), shape("qwen3-30b-a3b")
HYBRID = shape("qwen3.5-9b", layers=4, mtp_num_hidden_layers=1)
FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
EAGLE3 = shape("eagle3-8b", layers=1, draft_vocab_size=VOCAB // 2)
FP8_DRAFTS = drafting("draft_model", model=LLAMA, quantization="fp8")
CHUNKS = {"chunk_size": 1536, "local_size": 512, "original_max_position_embeddings": 2048}
SPARSE = {"dual_chunk_attention_config": CHUNKS | {"sparse_attention_threshold": 1500}}
# Each has a model's config and the settings. A drafter's `model` is a config too.
CASES = {
    "16-bit": (LLAMA, {}),
    "eager": (LLAMA, {"enforce_eager": True}),
    "FP8 KV": (LLAMA, {"kv_cache_dtype": "fp8"}),
    "int4": (LLAMA | INT4, {}),
    "int4, one request": (LLAMA | INT4, {"max_num_seqs": 1}),
    "FP8": (LLAMA, {"quantization": "fp8"}),
    "FP8 blocks": (LLAMA | FP8_BLOCKS, {"enforce_eager": True}),
    "NVFP4": (LLAMA | NVFP4, {"enforce_eager": True}),
    "LoRA": (LLAMA, {"enable_lora": True, "max_loras": 2}),
    "LoRA on int4": (LLAMA | INT4, {"enable_lora": True, "max_loras": 2, "enforce_eager": True}),
    "experts": (EXPERTS, {}),
    "int4 experts": (EXPERTS | INT4, {"enforce_eager": True}),
    "FP8 experts": (EXPERTS | FP8_BLOCKS, {}),
    "gpt-oss": (shape("gpt-oss-20b"), {}),
    "Gemma 4": (shape("gemma-4-26b-a4b", layers=6), {}),
    "latent": (shape("glm-4.7-flash"), {}),
    "dual chunks": (shape("qwen-7b-1m") | SPARSE, {}),
    "hybrid": (HYBRID, {}),
    "hybrid, eager": (HYBRID, {"enforce_eager": True}),
    "hybrid, MTP": (HYBRID, drafting("mtp")),
    "ngram": (LLAMA, drafting("ngram")),
    "EAGLE-3": (shape("llama-8b", layers=8), drafting("eagle3", model=EAGLE3)),
    "FP8 draft model": (LLAMA, FP8_DRAFTS),
    "FP8 draft model, eager": (LLAMA, FP8_DRAFTS | {"enforce_eager": True}),
}
SAMPLINGS = [
    Sampling(temperature=1.0),
    Sampling(temperature=1.0, top_p=0.9),
    Sampling(temperature=1.0, logprobs=3),
    Sampling(temperature=1.0, penalties=Penalties(1, 1, 2)),
    Sampling(temperature=1.0, top_k=5, bias=((1, 1.0),)),
    Sampling(temperature=1.0, allowed_tokens=(0, 1)),
]


class WithoutProducts(TorchFunctionMode):
    """Skips what would take a CPU long, and zeroes any index that a kernel should have written."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            return args[0].new_empty(*args[0].shape[:-1], len(args[1]))
        if func is torch._scaled_mm:
            return torch.empty(len(args[0]), args[1].shape[1], dtype=kwargs["out_dtype"])
        if func is torch.Tensor.addmm_:
            return args[0]
        result = func(*args, **kwargs)
        allocates = func in (torch.empty, torch.empty_like, torch.Tensor.new_empty)
        return result.zero_() if allocates and not result.is_floating_point() else result


def pretend_to_have(chip):
    """Returns a set that gains each kernel which would be compiled."""
    kernels, gpu = set(), AbsentGpu()

    def note_triton(key, fn, **_):
        kernels.add(f"{fn.module}.{fn.name} {key}")
        return True

    def note_cuda(code, name=""):
        defines = [line for line in code.splitlines() if line.startswith("#define")]
        kernels.add(" ".join([name, *defines]))
        return MagicMock(ptr=0)

    gpu.chip, chips.Chip = chip, lambda **of_the_interpreter: chip
    triton.runtime.driver.set_active(gpu)
    triton.knobs.runtime.jit_cache_hook = note_triton
    precompiling.compiling_in_parallel = contextlib.nullcontext
    nvrtc.compiled = nvrtc.hopper_binary = note_cuda
    nvrtc.loaded, nvrtc.driver = lambda function, name: function, lambda *arguments: None
    loading.attention_error = lambda *arguments: 0.0
    stream = MagicMock(cuda_stream=0)
    torch.cuda.current_stream = lambda: stream
    torch.cuda.get_device_capability = lambda: divmod(chip.capability, 10)
    for name in "synchronize", "stream", "Stream", "CUDAGraph":
        setattr(torch.cuda, name, MagicMock())
    return kernels


def set_up(folder, config, options, chip):
    def written(name, config):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        if "dual_chunk_attention_config" in config:
            write_budgets(folder / name, columns=100, diagonals=64)
        return str(folder / name)

    speculation = options.get("speculative_config", {})
    if "model" in speculation:
        drafter = {"model": written("drafter", speculation["model"])}
        options = options | {"speculative_config": speculation | drafter}
    fixed = {"load_format": "dummy", "max_model_len": CONTEXT, "attention_backend": "triton"}
    settings = parse_settings({"model": written("model", config)} | fixed | options)
    capability, libraries = divmod(chip.capability, 10), frozenset(["triton"])
    device = Device("cuda", "GPU", capability, 80 * GIB, 80 * GIB, libraries=libraries)
    [setup] = plan_ranks(settings, read_model_spec(settings), [device])
    return setup


def warmed_up(setup):
    """As a standby is, which measures nothing."""
    weights = Region.allocate(setup.weight_shapes, CPU).tensors
    runner = Runner(setup, weights, setup.backends, Collectives(setup.shard), CPU)
    warmup.load_kernels(runner)
    pool = Region.allocate(setup.pool_layout.tensors(BLOCKS), CPU)
    runner.pool = SealedPool(pool.tensors, runner.ops)
    warmup.capture_graphs(runner)
    return runner


def wave_of_requests(rng, numbers, settings):
    """Their count and their lengths are spread evenly over the powers of two."""
    count = min(int(2 ** rng.uniform(0, 8.2)), 2 * settings.max_num_seqs)
    longest, samplings = rng.uniform(0, 12.9 - count.bit_length() / 2), rng.sample(SAMPLINGS, 2)
    shared = [rng.randrange(VOCAB) for _ in range(rng.choice([0, 0, 0, 300]))]
    adapters = [None, Adapter("tuned", b"tuned", None)] if settings.enable_lora else [None]
    for _ in range(count):
        own = [rng.randrange(VOCAB) for _ in range(int(2 ** rng.uniform(longest / 2, longest)))]
        prompt = array("i", shared + own)
        yield Submission(
            next(numbers),
            prompt,
            len(prompt) + rng.randint(1, 12),
            rng.choice(samplings),
            scores_prompt=rng.random() < 0.3 / count,
            adapter=rng.choice(adapters),
        )


def serve(runner, waves):
    """Returns how many steps it took."""
    setup, rng, numbers, steps = runner.setup, random.Random(0), itertools.count(), 0
    clock = StepClock(StepCost(1e-3, 1e-6, 1e-12), 1.0)
    # With no times observed, it takes the same steps on any host.
    clock.observe = clock.observe_decodes = clock.observe_decodes_share = lambda *times: None
    planner = Planner(setup.settings, BlockPool(BLOCKS, 0), clock, setup.cache_groups)
    launched = deque()
    lone_token = Submission(next(numbers), array("i", [0]), 2, SAMPLINGS[0])
    others = (wave_of_requests(rng, numbers, setup.settings) for _ in range(waves))
    for wave in [lone_token], *others:
        for submission in wave:
            planner.queues.add(submission)
        while planner.queues.waiting or planner.queues.running:
            while len(launched) < 2 and (step := planner.plan(0)):
                launched.append(runner.launch(step.plan))
                steps += 1
            if slot := planner.queues.adapters.next_load():
                planner.queues.adapters.end_load(slot, succeeded=True)
            elif launched:
                planner.commit(launched.popleft().wait())
    return steps


def dry_run(chip, case, waves):
    kernels = pretend_to_have(CHIPS[chip])
    with tempfile.TemporaryDirectory() as folder, WithoutProducts():
        runner = warmed_up(set_up(Path(folder), *CASES[case], CHIPS[chip]))
        warm = set(kernels)
        steps = serve(runner, waves)
    found = {"warm": len(warm), "steps": steps, "late": sorted(kernels - warm)}
    print(json.dumps({"chip": chip, "case": case} | found), flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=CHIPS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--waves", type=int, default=30, help="of requests")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    runs = itertools.product(arguments.chips, arguments.cases, [arguments.waves])
    # Each run has a process to itself, in which nothing has been compiled.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.starmap(dry_run, runs, chunksize=1)


if __name__ == "__main__":
    main()
