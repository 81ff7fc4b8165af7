"""Each installed backend serves SmolLM2 with multi-step decoding, prefix caching and FP8 KV."""

import os
import sys

import pytest
import torch
from transformers import AutoTokenizer

from attention.choice import BACKENDS, Need
from execution.startup.devices import describe_device
from tests.support import models
from tests.support.hardware import needs_gpu
from tests.support.server import ROOT, Server

pytestmark = [needs_gpu, pytest.mark.slow]
FLAGS = ["--device", "cuda", "--num-gpu-blocks-override", 200, "--max-num-seqs", 8, "--no-standby"]
FLAGS += ["--max-num-batched-tokens", 64, "--num-scheduler-steps", 8, "--step-timeout", 20]
STORY = "The lighthouse keeper climbed the stairs every evening, and wrote down the weather. " * 5


def require(name):
    if refusal := BACKENDS[name].refusal(Need(describe_device("cuda"), "float16", True), []):
        pytest.skip(f"{name} {refusal}")


def check_answers(server, folder, tolerance, meanwhile=lambda streams: None):
    """On average, the chosen tokens' logits are within `tolerance` of the reference's best."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = [
        tokenizer.encode(STORY + end) for end in ("One day", "The capital of France", "1, 2,")
    ]
    streams = [server.stream(prompt=prompt, max_tokens=45, temperature=0) for prompt in prompts]
    meanwhile(streams)
    shortfalls = []
    for prompt, stream in zip(prompts, streams, strict=True):
        answer = stream.result()
        logits = models.reference_logits(folder, prompt + answer)[len(prompt) - 1 : -1]
        shortfalls.append(logits.max(1).values - logits[range(45), answer])
    print(f"mean shortfall {torch.cat(shortfalls).mean():.4f}: {streams[1].text[:60]!r}")
    assert torch.cat(shortfalls).mean() < tolerance
    usage = server.complete(prompt=prompts[0], max_tokens=1).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0


def backends_in_use(server):
    return [actor["attention"] for actor in server.status()["actors"] if actor["role"] == "worker"]


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_serves(smollm2, name):
    require(name)
    with Server(smollm2, *FLAGS, "--attention-backend", name, "--kv-cache-dtype", "fp8") as server:
        check_answers(server, smollm2, 0.05)
        assert backends_in_use(server) == [name] and not server.status()["incidents"]


def test_the_path_that_a_v100_takes(smollm2):
    require("xformers")
    path = os.pathsep.join([str(ROOT / "tests/support/as_volta"), str(ROOT), *sys.path])
    with Server(smollm2, *FLAGS, "--kv-cache-dtype", "fp8", env={"PYTHONPATH": path}) as server:
        check_answers(server, smollm2, 0.05)
        assert backends_in_use(server) == ["xformers"] and "of float16 weights" in server.log


def test_a_backend_that_keeps_faulting_is_replaced_in_mid_stream(smollm2):
    backends = "benchmarks.faulty_backend:FaultyTriton,torch"
    with Server(smollm2, *FLAGS, "--attention-backend", backends) as server:
        server.order("at-110", "illegal")
        check_answers(server, smollm2, 0.02)
        assert backends_in_use(server) == ["torch"]
        assert "moved rank 0 to torch" in server.status()["incidents"][-1]["action"]
