"""Gemma 3 and Mistral Small 3, whose checkpoints wrap a text model with a vision tower."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from contracts.errors import StartupError
from contracts.requests import Sampling
from contracts.settings import Settings
from execution.startup.assignment import choose_dtype
from execution.startup.devices import describe_device
from modeling.checkpoint.files import read_model_spec, read_text_config
from tests.modeling.test_architectures import PROMPTS, worst_error
from tests.modeling.test_quantization import FORMATS
from tests.support import models
from tests.support.hardware import needs_gpu, relative_error
from tests.support.local_engine import LocalEngine
from tests.support.local_group import generate_in_group
from tests.support.logs import logged
from tests.support.quantized import copy_with, quantize

WRAPPERS = {"gemma3": "Gemma3", "mistral": "Mistral3"}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}


def wrap(text_folder, folder, variant, published_layout=True):
    """The text model, as transformers saves it inside its wrapper."""
    text, name = models.reference_model(text_folder), WRAPPERS[variant]
    config = getattr(transformers, f"{name}Config")(
        text_config=text.config.to_dict(),
        vision_config=dict(TOWER),
        tie_word_embeddings=text.config.tie_word_embeddings,
        mm_tokens_per_image=4,
    )
    wrapper = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.lm_head.load_state_dict(text.lm_head.state_dict())
    wrapper.save_pretrained(folder, save_original_format=published_layout)
    transformers.TokenizersBackend.from_pretrained(text_folder).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return {name: models.write_model(tmp_path_factory.mktemp(name), name) for name in WRAPPERS}


@pytest.mark.parametrize("published_layout", [True, False])
@pytest.mark.parametrize("variant", WRAPPERS)
def test_only_the_text_model_loads(texts, tmp_path, variant, published_layout):
    folder = wrap(texts[variant], tmp_path, variant, published_layout)
    assert any("vision_tower" in name for name in load_file(folder / "model.safetensors"))
    with logged() as warnings:
        engine = LocalEngine(folder)
    expected = [models.reference_answer(texts[variant], prompt, 5) for prompt in PROMPTS]
    assert engine.generate(PROMPTS, 5) == expected and not warnings


def test_a_quantization_config_names_modules_as_the_wrapper_does(texts, tmp_path):
    folder = wrap(texts["mistral"], tmp_path / "wrapped", "mistral")
    skipped = "language_model.model.layers.1.mlp.down_proj"

    def wanted(module):
        return module.startswith("language") and module.endswith("_proj") and module != skipped

    config = FORMATS["fp8"] | {"ignored_layers": [skipped]}
    quantized, twin = quantize(folder, tmp_path, config, wanted)
    engine = LocalEngine(quantized)
    assert engine.generate(PROMPTS, 5) == LocalEngine(twin).generate(PROMPTS, 5)
    down = [engine.store.weights.tensors[f"model.layers.{n}.mlp.down_proj"] for n in (0, 1)]
    assert [matrix.dtype for matrix in down] == [torch.uint8, torch.float32]


@pytest.mark.parametrize("nested", [True, False])
def test_overrides_reach_the_text_model(texts, tmp_path, nested):
    folder, change = wrap(texts["mistral"], tmp_path, "mistral"), {"max_position_embeddings": 99}
    overrides = {"text_config": change} if nested else change
    settings = Settings(model=str(folder), hf_overrides=overrides)
    assert read_model_spec(settings).context == 99
    assert read_text_config(settings)["vocab_size"] == models.VOCAB


def test_another_text_model_is_refused(texts, tmp_path):
    folder = wrap(texts["mistral"], tmp_path / "wrapped", "mistral")
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"model_type": "llama"}
    with pytest.raises(StartupError, match="this one's is llama"):
        LocalEngine(copy_with(folder, tmp_path / "other", {}, text_config=text))


def test_a_rope_override_scales_only_gemmas_full_layers(texts):
    overrides = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    model = read_model_spec(Settings(model=str(texts["gemma3"]), hf_overrides=overrides))
    assert [layer.mixer.rope.parameters.get("factor") for layer in model.layers] == [None, 2, None]


def test_gemma_never_runs_in_float16(texts):
    model, cpu = read_model_spec(Settings(model=str(texts["gemma3"]))), describe_device("cpu")
    volta, hopper = (replace(cpu, kind="cuda", capability=each) for each in ((7, 0), (9, 0)))
    assert choose_dtype("auto", model, [volta]) == "float32"
    assert choose_dtype("auto", model, [hopper]) == "bfloat16"
    with pytest.raises(StartupError, match="overflow in float16"):
        choose_dtype("float16", model, [volta])


@pytest.mark.slow
def test_gemma_on_two_stages_of_two_ranks_far_past_its_window(texts):
    expected = [models.reference_answer(texts["gemma3"], prompt, 50) for prompt in PROMPTS]
    assert generate_in_group(texts["gemma3"], 2, 2, PROMPTS, 50, [Sampling()] * 4) == expected


@needs_gpu
def test_gemma_with_heads_of_256_through_cuda_graphs(tmp_path):
    folder = models.write_model(tmp_path, "gemma3", head_dim=256, query_pre_attn_scalar=256)
    for prompts in (PROMPTS, PROMPTS[2:3]):
        error, engine = worst_error(folder, prompts, 40, device="cuda", max_num_seqs=4)
        assert len(engine.runner.graphs) > 0 and error < 6e-2


@needs_gpu
def test_mistral_small_through_cuda_graphs(tmp_path):
    text = models.write_model(tmp_path / "text", "mistral", head_dim=128)
    folder = wrap(text, tmp_path / "wrapped", "mistral")
    engine = LocalEngine(folder, device="cuda", dtype="half", max_num_batched_tokens=37)
    assert len(engine.runner.graphs) > 0
    for prompt, answer, got in zip(PROMPTS, *engine.logits(PROMPTS, 8), strict=True):
        expected = models.reference_logits(text, prompt + answer)[len(prompt) - 1 : -1]
        assert relative_error(got, expected) < 1e-2
