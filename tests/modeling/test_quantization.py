"""Each quantized format against the same weights unpacked, and checkpoints that are broken."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from contracts.errors import StartupError
from contracts.requests import Sampling
from contracts.settings import Settings
from contracts.weight_schemes import Scheme
from modeling.checkpoint.files import model_folder
from modeling.checkpoint.quantized.config import describe_quantization
from modeling.checkpoint.quantized.formats import StoredLinear
from modeling.checkpoint.reader import Checkpoint
from tests.support import models
from tests.support.hardware import needs_gpu, relative_error
from tests.support.local_engine import LocalEngine
from tests.support.local_group import generate_in_group
from tests.support.logs import logged
from tests.support.quantized import copy_with, quantize, with_compressed_tensors

PROMPTS = [models.random_tokens(length, seed=length) for length in (1, 45)]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
CT_FP4, E4M3 = {"num_bits": 4, "type": "float"}, torch.float8_e4m3fn
FORMATS = {
    "gptq": GPTQ,
    "gptq-asymmetric": GPTQ | {"sym": False, "group_size": 64},
    "gptq-v2-rows": GPTQ | {"sym": False, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "gptq-desc-act": GPTQ | {"desc_act": True},
    "gptq-8-bits": GPTQ | {"bits": 8, "sym": False, "group_size": 128},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
    "fp8": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-blocks": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "ct-int4": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "ct-asymmetric": {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
    "ct-int8": {"num_bits": 8, "strategy": "channel"},
    "ct-fp8": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "ct-nvfp4": CT_FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": E4M3},
    "ct-mxfp4": CT_FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "modelopt-fp8": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]},
}
W = 0xF9A50C31 - 2**32
GATE_UP = "model.layers.0.mlp.gate_up"


def checkpoints(folder, name, variant="llama-biased", **sizes):
    source = models.write_model(folder / "source", variant, **sizes)
    write = with_compressed_tensors if name.startswith("ct-") else quantize
    return write(source, folder, FORMATS[name])


def worst_error(folder, twin, prompts=PROMPTS, **settings):
    answers, logits = LocalEngine(folder, **settings).logits(prompts, 4)
    return max(
        relative_error(got, models.reference_logits(twin, prompt + answer)[len(prompt) - 1 : -1])
        for prompt, answer, got in zip(prompts, answers, logits, strict=True)
    )


@pytest.mark.parametrize(
    ("storage", "tensors", "expected"),
    [
        (
            "gptq",
            {"qweight": [[W, 0x76543210]], "qzeros": [[0x77777747]], "scales": [[0.5, 0.25]]},
            [[-3.5, -2.5, 2, -4, -1.5, 1, 0.5, 3.5], [-1.25, -1, -0.75, -0.5, -0.25, 0, 0.25, 0.5]],
        ),
        (
            "awq",
            {"qweight": [[W]], "qzeros": [[0x76543210]], "scales": [[0.5] * 8]},
            [[0.5], [0.5], [1], [2.5], [5], [1.5], [-1.5], [4]],
        ),
        (
            "pack-quantized",
            {"weight_packed": [[W]], "weight_scale": [[1.0]]},
            [[-7, -5, 4, -8, -3, 2, 1, 7]],
        ),
    ],
)
def test_known_words(tmp_path, storage, tensors, expected):
    typed = {
        f"m.{name}": torch.tensor(values, dtype=torch.half if "scale" in name else torch.int32)
        for name, values in tensors.items()
    }
    save_file(typed, tmp_path / "model.safetensors")
    shape = len(expected), len(expected[0])
    stored = StoredLinear(Checkpoint(tmp_path), "m", *shape, Scheme(storage, "int4"), "cpu")
    codes, scales, zeros, _ = stored.unpack(*map(range, shape))
    assert ((codes.T.float() - zeros) * scales).T.tolist() == expected


# ModelOpt's FP8 differs from the other only in its config, which `test_fp4` covers.
@pytest.mark.parametrize("name", [name for name in FORMATS if name != "modelopt-fp8"])
def test_a_format_equals_its_twin_on_one_rank_and_on_two(tmp_path, name):
    folder, twin = checkpoints(tmp_path, name)
    with logged() as warnings:
        assert worst_error(folder, twin) < 1e-4
    assert not warnings
    scored = generate_in_group(folder, 2, 1, PROMPTS, 4, [Sampling(logprobs=0)] * 2, scores=True)
    for prompt, (answer, logprobs) in zip(PROMPTS, scored, strict=True):
        best = models.reference_logits(twin, prompt + answer).log_softmax(1).max(1).values
        assert logprobs == pytest.approx(best[len(prompt) - 1 : -1].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("actorder", "scattered"),
    [("group", True), ("dynamic", True), ("GROUP", True), (True, True), ("static", False)],
)
def test_each_name_for_activation_order(actorder, scattered):
    weights = FORMATS["ct-int4"] | {"type": "int", "actorder": actorder}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config["config_groups"] = {"all": {"targets": ["Linear"], "weights": weights}}
    quantization = describe_quantization(config, "config.json", None)
    assert quantization.scheme_of("model.layers.0.mlp.up_proj").act_order == scattered


def test_glm_at_eight_bits_split_unevenly_over_two_stages(tmp_path):
    folder, twin = checkpoints(tmp_path, "gptq-8-bits", "glm")
    expected = [models.reference_answer(twin, prompt, 8) for prompt in PROMPTS]
    assert generate_in_group(folder, 3, 2, PROMPTS, 8, [Sampling()] * 2) == expected


def test_exclusions_a_quantized_head_and_an_older_config_file(tmp_path):
    def wanted(module):
        return module == "lm_head" or (module.endswith("_proj") and ".1.mlp" not in module)

    config = GPTQ | {"dynamic": {r"-:.*\.1\.mlp": {}}, "lm_head": True}
    source = models.write_model(tmp_path / "source", "qwen2", vocab_size=304)
    folder, twin = quantize(source, tmp_path, config, wanted)
    (folder / "config.json").write_bytes((twin / "config.json").read_bytes())
    del config["quant_method"]
    (folder / "quantize_config.json").write_text(json.dumps(config), "utf-8-sig")
    assert worst_error(folder, twin, quantization="GPTQ_Marlin") < 1e-4


@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
def test_a_long_list_of_exclusions_is_one_rule(method):
    """A config may name every norm and router, and Python keeps only 512 compiled patterns."""
    names = [f"model.layers.{n}.mlp.gate" for n in range(900)] + ["model.layers.7.mlp.up_proj"]
    group = {"targets": ["Linear"], "weights": FORMATS["ct-fp8"]}
    config = {"quant_method": method, "ignored_layers": names, "ignore": names}
    config |= {"format": "float-quantized", "config_groups": {"all": group}}
    quantization = describe_quantization(config, "config.json", None)
    assert len(quantization.rules) == 2
    assert not any(map(quantization.scheme_of, names[::100]))
    assert quantization.scheme_of("model.layers.7.mlp.gate_proj").codes == "fp8"


def test_fp8_on_loading_halves_the_matrices(tiny):
    assert 1e-3 < worst_error(tiny, tiny, quantization="fp8") < 0.25
    plain, eight = (
        LocalEngine(tiny, dtype="half", quantization=method).store.weights.tensors[GATE_UP]
        for method in (None, "fp8")
    )
    assert (plain.element_size(), eight.element_size()) == (2, 1)


@pytest.mark.parametrize("name", ["gptq-desc-act", "fp8-blocks", "nvfp4"])
def test_dummy_weights_need_only_the_config(tmp_path, name):
    folder, _ = checkpoints(tmp_path, name)
    (folder / "model.safetensors").unlink()
    engine = LocalEngine(folder, load_format="dummy")
    assert all(0.3 < logits.std() < 3 for logits in engine.logits(PROMPTS, 2)[1])
    assert engine.store.load_weights() == engine.store.load_weights()


@pytest.mark.slow
def test_smollm2_keeps_its_perplexity_at_eight_bits(smollm2, tmp_path):
    source = model_folder(Settings(model=smollm2), weights=True)
    folder, _ = quantize(source, tmp_path, GPTQ | {"bits": 8, "group_size": 64})
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokens = AutoTokenizer.from_pretrained(source).encode(text)
    engine = LocalEngine(folder)
    engine.submit(0, tokens, 1, scores_prompt=True)
    [progress] = engine.progress()
    loss = -torch.tensor([score.logprob for score in progress.prompt_report.scores]).mean()
    logits = models.reference_logits(smollm2, tokens)[:-1]
    reference = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]))
    print(f"Perplexity {loss.exp():.4f}, against {reference.exp():.4f}")
    assert abs(loss.exp() / reference.exp() - 1) < 0.02


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return checkpoints(tmp_path_factory.mktemp("sound"), "gptq-desc-act")[0]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("qzeros", None, r"broken has no tensor \S+k_proj.qzeros"),
        ("scales", lambda t: t[1:], r"k_proj.scales in \S+safetensors has shape \(2, 32\)"),
        ("qweight", torch.Tensor.float, r"k_proj.qweight in \S+safetensors is torch.float32"),
        ("g_idx", lambda t: t.flip(0), r"k_proj.g_idx in \S+safetensors orders its inputs unlike"),
        ("g_idx", lambda t: t // 2, r"k_proj.g_idx in \S+safetensors has groups of another size"),
    ],
)
def test_a_broken_tensor_is_named(sound, tmp_path, part, change, message):
    tensors, name = (
        load_file(sound / "model.safetensors"),
        f"model.layers.1.self_attn.k_proj.{part}",
    )
    tensor = tensors.pop(name)
    tensors |= {name: change(tensor)} if change else {}
    with pytest.raises(StartupError, match=message):
        LocalEngine(copy_with(sound, tmp_path / "broken", tensors))


def test_a_truncated_shard_is_named(sound, tmp_path):
    tensors = load_file(sound / "model.safetensors")
    shard = copy_with(sound, tmp_path / "broken", tensors) / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    index = {"weight_map": dict.fromkeys(tensors, shard.name)}
    shard.with_suffix(".safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match=r"Can't read model\.\S+ from \S+model.safetensors"):
        LocalEngine(shard.parent)


@pytest.mark.parametrize(
    ("config", "asked", "message"),
    [
        (GPTQ | {"bits": 3}, None, r"config.json is not supported: the number of bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, None, "checkpoint_format is marlin"),
        (GPTQ | {"dynamic": {"-:.*q_proj": {}}}, None, "computed as one"),
        (GPTQ, None, "g_idx in .* is scattered"),
        ({"quant_method": "gptq", "bits": 4}, None, "'group_size' is missing"),
        (FORMATS["awq"] | {"version": "gemv"}, None, "version is gemv"),
        ({"quant_method": "bitsandbytes"}, None, "quant_method is bitsandbytes"),
        (GPTQ, "awq_marlin", "quantization is awq_marlin, but the checkpoint is gptq"),
        (None, "gptq", "the checkpoint is not quantized"),
    ],
)
def test_an_unsupported_variant_is_named(sound, config, asked, message):
    with pytest.raises(StartupError, match=message):
        LocalEngine(sound, hf_overrides={"quantization_config": config}, quantization=asked)


@needs_gpu
@pytest.mark.parametrize("name", ["gptq-desc-act", "gptq-8-bits", "awq", "fp8-blocks", "nvfp4"])
def test_a_format_through_cuda_graphs(tmp_path, name):
    folder, twin = checkpoints(tmp_path, name, "glm", hidden_size=192, head_dim=32)
    settings = {"device": "cuda", "dtype": "half", "max_num_batched_tokens": 32}
    for prompts in (PROMPTS, PROMPTS[:1]):
        assert worst_error(folder, twin, prompts, **settings) < (0.3 if "fp8" in name else 2e-2)
