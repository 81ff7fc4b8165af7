"""Steps with adapters replay CUDA graphs of their own. These need a GPU, but not peft."""

import pytest
import torch

from benchmarks.adapters import write_adapter
from contracts.requests import Adapter
from modeling.adapters.peft_folder import read_adapter
from tests.support.hardware import needs_gpu, relative_error
from tests.support.local_engine import LocalEngine
from tests.support.models import random_tokens, write_model

LORA = {"enable_lora": True, "max_loras": 2, "max_num_seqs": 4, "max_num_batched_tokens": 64}


@needs_gpu
@pytest.mark.parametrize("steps", [1, 4])
def test_graphs_give_each_request_its_adapter_as_the_cpu_does(tmp_path, steps):
    model = write_model(tmp_path / "model", "llama", head_dim=64)
    cpu = LocalEngine(model, **LORA)
    gpu = LocalEngine(model, "cuda", dtype="float16", num_scheduler_steps=steps, **LORA)
    adapters = [None]
    for seed in range(3):
        folder = write_adapter(cpu.runner.setup.model, tmp_path / str(seed), 8, seed)
        summary, weights = read_adapter(str(folder), cpu.settings)
        adapters.append(Adapter(str(seed), summary.digest, weights))
    gpu.runner.run_layers = None  # Every step must find a graph.
    prompt = random_tokens(21)
    answers, logits = gpu.logits([prompt] * 4, 9, adapters)
    for adapter, answer, own in zip(adapters, answers, logits, strict=True):
        prompts = [prompt + answer[:count] for count in range(9)]
        expected = torch.cat(cpu.logits(prompts, 1, [adapter] * 9)[1])
        assert relative_error(own, expected) < 0.02
    assert all(relative_error(own[0], logits[0][0]) > 0.1 for own in logits[1:])
    assert gpu.store.adapters.verify()
