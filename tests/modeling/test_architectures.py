import json

import pytest
import torch

from tests.actors.test_gpu_backends import require
from tests.support import models
from tests.support.hardware import needs_gpu, relative_error
from tests.support.local_engine import LocalEngine


def worst_error(folder, prompts, count, **settings):
    engine = LocalEngine(folder, **settings)
    errors = [
        relative_error(got, models.reference_logits(folder, prompt + answer)[len(prompt) - 1 : -1])
        for prompt, answer, got in zip(prompts, *engine.logits(prompts, count), strict=True)
    ]
    return torch.tensor(errors).max().item(), engine


PROMPTS = [models.random_tokens(length, seed=length) for length in (1, 16, 45, 90)]


@pytest.mark.parametrize("variant", models.VARIANTS)
def test_logits_match_transformers(variant, tmp_path):
    folder = models.write_model(tmp_path, variant)
    assert worst_error(folder, PROMPTS, 6, max_num_batched_tokens=37)[0] < 1e-4


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_mistral_has_windows_only_in_the_layers_that_its_config_names(tmp_path, model_type):
    types = ["full_attention", "sliding_attention", "full_attention"]
    path = models.write_model(tmp_path, "mistral-window", head_dim=16) / "config.json"
    changes = {"layer_types": types, "model_type": model_type}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert worst_error(tmp_path, PROMPTS[2:3], 2)[0] < 1e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 8e-2), ("half", 1e-2)])
def test_sixteen_bit_logits_are_close(tiny, dtype, tolerance):
    assert worst_error(tiny, PROMPTS, 3, dtype=dtype)[0] < tolerance


@needs_gpu
@pytest.mark.parametrize("variant", ["llama-biased", "mistral-window", "qwen2-window", "qwen3"])
def test_logits_match_on_the_gpu(variant, tmp_path):
    folder = models.write_model(tmp_path, variant)
    settings = {"device": "cuda", "dtype": "half", "max_num_batched_tokens": 37}
    assert worst_error(folder, PROMPTS, 6, **settings)[0] < 1e-2
    assert worst_error(folder, PROMPTS[2:3], 6, **settings)[0] < 1e-2


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 6e-2), ("float16", 1e-2)])
def test_smollm2_matches_through_cuda_graphs(smollm2, dtype, tolerance):
    tokenizer = models.transformers.AutoTokenizer.from_pretrained(smollm2)
    text = "The lighthouse keeper climbed the stairs every evening, and wrote down the weather. "
    prompts = [tokenizer.encode(text * times) for times in (1, 3, 10, 40, 90)]
    for batch in (prompts, prompts[1:2]):
        error, engine = worst_error(smollm2, batch, 12, device="cuda", dtype=dtype)
        print(f"SmolLM2 {dtype}, batch of {len(batch)}: relative error {error:.4f}")
        assert len(engine.runner.graphs) > 0
        assert error < tolerance


@needs_gpu
@pytest.mark.parametrize("name", ["vllm-flash-attn", "flashinfer", "flash-attn"])
def test_libraries_match_through_cuda_graphs(smollm2, name):
    require(name)
    prompts = [models.random_tokens(length, length, 5000) for length in (5, 60, 300)]
    error, engine = worst_error(smollm2, prompts, 20, device="cuda", attention_backend=name)
    assert len(engine.runner.graphs) > 0 and error < 6e-2
