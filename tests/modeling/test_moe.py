"""The families with experts, against transformers. `test_architectures` checks them in chunks."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from contracts.errors import StartupError
from contracts.requests import Sampling
from contracts.settings import Settings
from gpu_ops.weight_layout import to_fp8
from modeling.checkpoint import reader
from modeling.checkpoint.files import read_config, read_model_spec
from modeling.parallel.sharding import plan_shards
from tests.modeling.test_architectures import PROMPTS
from tests.modeling.test_quantization import FORMATS
from tests.modeling.test_quantization import worst_error as worst_error_beside_twin
from tests.support import models
from tests.support.hardware import needs_gpu, relative_error
from tests.support.local_engine import LocalEngine
from tests.support.local_group import generate_in_group
from tests.support.logs import logged
from tests.support.quantized import as_compressed_tensors, copy_with, quantize

FAMILIES = ["qwen3-moe", "mixtral", "granite-moe", "glm4-moe"]
GREEDY = [Sampling()] * len(PROMPTS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: models.write_model(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


def is_projection(module):
    return module.endswith(("_proj", ".w1", ".w2", ".w3"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_second_turn_comes_from_the_prefix_cache(folders, family):
    engine, first = LocalEngine(folders[family]), PROMPTS[2]
    second = first + engine.generate([first], 8)[0] + [7, 8, 9]
    engine.submit(1, second, 6)
    progress = list(engine.progress())
    assert progress[0].prompt_report.cached_tokens == 48
    assert [p.token for p in progress] == models.reference_answer(folders[family], second, 6)


@pytest.mark.parametrize("family", FAMILIES)
def test_both_layouts_load_with_no_tensor_left_over(folders, family, tmp_path):
    stacked = models.write_model(tmp_path, family, published_layout=False)
    names = [set(load_file(folder / "model.safetensors")) for folder in (folders[family], stacked)]
    assert names[0] != names[1]
    with logged() as warnings:
        answers = [LocalEngine(f).generate(PROMPTS, 3) for f in (folders[family], stacked)]
    assert answers[0] == answers[1] and not warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tp_size", "stages", "expert_parallel"),
    [
        ("qwen3-moe", 2, 2, False),
        ("qwen3-moe", 3, 1, True),
        ("mixtral", 3, 1, False),
        ("mixtral", 2, 2, True),
        ("granite-moe", 2, 2, False),
        ("granite-moe", 4, 1, True),
        ("glm4-moe", 3, 1, False),
        ("glm4-moe", 2, 2, True),
    ],
)
def test_groups_give_transformers_tokens(folders, family, tp_size, stages, expert_parallel):
    folder, flags = folders[family], {"enable_expert_parallel": expert_parallel}
    expected = [models.reference_answer(folder, prompt, 8) for prompt in PROMPTS]
    assert generate_in_group(folder, tp_size, stages, PROMPTS, 8, GREEDY, **flags) == expected


def quantized_pair(source, folder, name):
    if name == "ct-int4":
        return as_compressed_tensors(*quantize(source, folder, FORMATS["gptq"], is_projection))
    return quantize(source, folder, FORMATS[name], is_projection)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3-moe", "gptq"),
        ("qwen3-moe", "fp8-blocks"),
        ("qwen3-moe", "ct-int4"),
        ("mixtral", "gptq-desc-act"),
        ("mixtral", "fp8"),
        ("glm4-moe", "awq"),
    ],
)
def test_quantized_experts_stay_packed_and_match_their_twin(folders, family, name, tmp_path):
    quantized, twin = quantized_pair(folders[family], tmp_path, name)
    assert worst_error_beside_twin(quantized, twin) < 1e-4
    tensors = LocalEngine(quantized).store.weights.tensors
    assert tensors["model.layers.2.experts.gate_up"].dtype == torch.uint8


@pytest.mark.parametrize("name", ["gptq-asymmetric", "gptq-desc-act", "awq", "fp8", "nvfp4"])
def test_a_quantized_router_is_unpacked(folders, name, tmp_path):
    """GPTQModel and AutoAWQ take it for one more linear layer, unless they are told otherwise."""

    def is_linear(module):
        return is_projection(module) or module.endswith("mlp.gate")

    pair = quantize(folders["qwen3-moe"], tmp_path, FORMATS[name], is_linear)
    with logged() as warnings:
        assert worst_error_beside_twin(*pair) < 1e-4
    assert not warnings


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-desc-act", "fp8-blocks"])
def test_quantized_experts_on_several_ranks(folders, name, tmp_path):
    quantized, twin = quantized_pair(folders["glm4-moe"], tmp_path, name)
    expected = [models.reference_answer(twin, prompt, 6) for prompt in PROMPTS]
    assert generate_in_group(quantized, 2, 1, PROMPTS, 6, GREEDY) == expected


@pytest.mark.parametrize("family", ["qwen3-moe", "granite-moe"])
def test_fp8_as_the_experts_load(folders, family, tmp_path):
    tensors = load_file(folders[family] / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("_proj.weight", "_linear.weight")):
            codes, scales = to_fp8(tensor.flatten(0, -2))
            tensors[name] = (codes.float() * scales).view(tensor.shape)
    twin = copy_with(folders[family], tmp_path / "twin", tensors)
    assert worst_error_beside_twin(folders[family], twin, quantization="fp8") < 1e-4


def test_glms_prediction_layer_is_skipped_in_silence(folders, tmp_path):
    tensors = load_file(folders["glm4-moe"] / "model.safetensors")
    tensors["model.layers.3.eh_proj.weight"] = torch.ones(4, 4)
    with logged() as warnings:
        LocalEngine(copy_with(folders["glm4-moe"], tmp_path / "copy", tensors))
    assert not warnings


def test_a_file_of_very_many_tensors_is_opened_once(folders, tmp_path, monkeypatch):
    tensors = load_file(folders["qwen3-moe"] / "model.safetensors")
    tensors |= {f"model.layers.{n}.mlp.input_scale": torch.ones(1) for n in range(5000)}
    folder, opened = copy_with(folders["qwen3-moe"], tmp_path / "copy", tensors), []
    monkeypatch.setattr(
        reader, "safe_open", lambda path, **more: opened.append(path) or safe_open(path, **more)
    )
    answers = LocalEngine(folder).generate(PROMPTS, 3)
    assert len(opened) == 1
    assert answers == LocalEngine(folders["qwen3-moe"]).generate(PROMPTS, 3)


def test_a_missing_expert_is_named(folders, tmp_path):
    tensors = load_file(folders["qwen3-moe"] / "model.safetensors")
    del tensors[name := "model.layers.2.mlp.experts.5.up_proj.weight"]
    with pytest.raises(StartupError, match=name):
        LocalEngine(copy_with(folders["qwen3-moe"], tmp_path / "copy", tensors))


def test_more_ranks_than_whole_experts_are_refused(folders):
    model = read_model_spec(Settings(model=str(folders["mixtral"])))
    assert len(plan_shards(model, 5, [1])) == 5
    with pytest.raises(StartupError, match="only 4 experts"):
        plan_shards(model, 5, [1], expert_parallel=True)


@pytest.mark.parametrize(
    ("config", "nearest"),
    [
        ({"architectures": ["Qwen3VLMoeForConditionalGeneration"]}, "Qwen3MoeForCausalLM"),
        ({"architectures": ["Glm4vMoeForCausalLM"]}, "Glm4MoeForCausalLM"),
        ({"architectures": ["DbrxForCausalLM"], "num_local_experts": 8}, "Qwen3MoeForCausalLM"),
        ({"architectures": ["GPT2LMHeadModel"]}, "LlamaForCausalLM"),
    ],
)
def test_an_unknown_architecture_is_refused_with_the_nearest(tmp_path, config, nearest):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"nearest that is: {nearest}"):
        read_config(Settings(model=str(tmp_path)))


def test_describing_and_planning_a_model_need_no_torch():
    code = "import sys, modeling.models, modeling.weight_table; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def median_error(folder, twin, prompts, **settings):
    """In 16 bits a near tie may choose another expert, which spoils a few tokens' logits."""
    engine = LocalEngine(folder, device="cuda", dtype="half", **settings)
    assert len(engine.runner.graphs) > 0
    errors = []
    for prompt, answer, got in zip(prompts, *engine.logits(prompts, 8), strict=True):
        expected = models.reference_logits(twin, prompt + answer)[len(prompt) - 1 : -1]
        errors += map(relative_error, got, expected)
    return torch.tensor(errors).median().item()


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_through_cuda_graphs(folders, family):
    for prompts in (PROMPTS, PROMPTS[2:3]):
        assert median_error(folders[family], folders[family], prompts, max_num_seqs=4) < 1e-2


@needs_gpu
@pytest.mark.parametrize(
    ("name", "tolerance"), [("awq", 2e-2), ("fp8-blocks", 2e-1), ("nvfp4", 2e-2)]
)
def test_quantized_experts_match_through_cuda_graphs(folders, name, tolerance, tmp_path):
    pair = quantized_pair(folders["qwen3-moe"], tmp_path, name)
    assert median_error(*pair, PROMPTS, max_num_seqs=4) < tolerance
