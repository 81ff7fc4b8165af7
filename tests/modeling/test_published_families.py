"""Recent families, from their published layouts, against transformers."""

import functools
import json
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.shapes import SHAPES
from contracts.errors import StartupError
from contracts.requests import Sampling
from contracts.settings import Settings
from execution.startup.assignment import choose_dtype, plan_ranks
from execution.startup.devices import describe_device
from gpu_ops import experts
from kv.blocks import SCRATCH_BLOCK
from kv.layout import blocks_needed
from modeling.checkpoint.files import read_model_spec
from serve_app.cli.plan_command import plan_for
from serve_app.cli.what_fits import estimate_capacity
from tests.modeling.test_quantization import FORMATS
from tests.support import models, published
from tests.support.hardware import needs_gpu, relative_error
from tests.support.local_engine import LocalEngine
from tests.support.local_group import generate_in_group
from tests.support.logs import logged
from tests.support.quantized import copy_with, quantize

CHUNK, BLOCK_SIZE = 37, 16
PROMPTS = [models.random_tokens(length, seed=length) for length in (1, 45, 90)]  # Windows are 20.
each_design = pytest.mark.parametrize("family", ["deepseek-v3", "gemma-4-26b", "gpt-oss"])


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: published.Published(tmp_path_factory.mktemp(name), name))


def engine_of(folder, **settings):
    """It counts the tokens that it computes."""
    engine = LocalEngine(folder, max_num_batched_tokens=CHUNK, max_num_seqs=4, **settings)
    engine.computed, launch = [], engine.runner.launch
    engine.runner.launch = lambda plan: engine.computed.append(len(plan.tokens)) or launch(plan)
    return engine


def errors(model, engine, count, prompts=PROMPTS):
    """Of the logits at each position of each answer."""
    return torch.tensor(
        [
            relative_error(row, expected)
            for prompt, answer, got in zip(prompts, *engine.logits(prompts, count), strict=True)
            for row, expected in zip(got, model.logits(prompt, answer), strict=True)
        ]
    )


def fewest_blocks(model, tokens):
    settings = Settings(model=str(model.folder))
    [rank] = plan_ranks(settings, read_model_spec(settings), [describe_device("cpu")])
    return blocks_needed(rank.cache_groups, tokens, BLOCK_SIZE, CHUNK)


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_model_spec(Settings(model=str(folder), load_format="dummy"))


@pytest.mark.parametrize("family", published.CONFIGS)
def test_logits_match_in_odd_chunks_and_past_the_window(model_of, family):
    model = model_of(family)
    with logged() as warnings:
        engine = engine_of(model.folder)
    assert errors(model, engine, 25).max() < 1e-4
    assert not [line for line in warnings if "checkpoint" in str(line)]


@each_design
@pytest.mark.parametrize("from_host", [False, True], ids=["device", "host"])
def test_a_second_turn_and_a_fork_resume_from_the_prefix_cache(model_of, family, from_host):
    model, prompt = model_of(family), PROMPTS[2]
    sizes = {"blocks": fewest_blocks(model, 130), "host_blocks": 99} if from_host else {}
    engine = engine_of(model.folder, **sizes)
    [answer] = engine.generate([prompt], 10)
    engine.generate([models.random_tokens(125, seed=1)], 1)  # It evicts them from a small pool.
    for later, cached in ([*prompt, *answer, 5, 6], 96), ([*prompt[:50], 5, 6], 48):
        engine.computed.clear()
        assert model.is_greedy(later, *engine.generate([later], 4))
        assert sum(engine.computed) == len(later) - cached + 3


@pytest.mark.slow
@each_design
def test_preemption_changes_no_token(model_of, family):
    model, prompts = model_of(family), [models.random_tokens(9, seed) for seed in range(4)]
    engine = engine_of(model.folder, blocks=fewest_blocks(model, 50), enable_prefix_caching=False)
    assert all(map(model.is_greedy, prompts, engine.generate(prompts, 30)))
    assert sum(engine.computed) > 4 * (9 + 30)


@pytest.mark.slow
@each_design
def test_a_fault_that_spoils_all_but_the_sealed_blocks_changes_no_token(model_of, family):
    model, launches, answer = model_of(family), deque(), []
    engine = engine_of(model.folder, blocks=64)
    planner, pool = engine.planner, engine.runner.pool
    engine.submit(0, PROMPTS[2], 30)
    for turn in range(99):
        while len(launches) < 2 and (step := planner.plan(0)):
            launches.append(engine.runner.launch(step.plan))
        if turn in (1, 7, 20):
            launches.clear()
            sealed = set(planner.queues.sealed_blocks())
            pool.pages[:, list(set(range(SCRATCH_BLOCK + 1, 65)) - sealed)] = torch.nan
            assert sealed and pool.intact(np.array([*sealed]))
            planner.resume(epoch=turn, kv_intact=True)
        elif launches:
            answer += [progress.token for progress in planner.commit(launches.popleft().wait())]
    assert len(answer) == 30 and model.is_greedy(PROMPTS[2], answer)


@each_design
def test_an_fp8_pool_with_the_checkpoints_scales_stays_close(model_of, family, tmp_path):
    model = model_of(family)
    scales = {
        name.replace("o_proj.weight", f"{kind}_scale"): torch.tensor(scale)
        for name in model.tensors
        for kind, scale in (("k", 0.05), ("v", 0.3))
        if name.endswith("o_proj.weight")
    }
    folder = copy_with(model.folder, tmp_path / "scaled", model.tensors | scales)
    assert 1e-3 < errors(model, engine_of(folder, kv_cache_dtype="fp8"), 4).median() < 0.2


def test_gemmas_keys_fit_the_scales_that_were_calibrated_on_transformers(tmp_path):
    model = published.Published(tmp_path / "plain", "gemma-4-text", head_dim=256)
    prompt = models.random_tokens(15)
    cache = model.reference(torch.tensor([prompt]), use_cache=True).past_key_values
    scales = {
        f"model.layers.{index}.self_attn.k_scale": layer.keys.detach().abs().max() / 448
        for index, layer in enumerate(cache.layers)
    }
    folder = copy_with(model.folder, tmp_path / "scaled", model.tensors | scales)
    assert errors(model, engine_of(folder, kv_cache_dtype="fp8"), 1, [prompt]).max() < 0.1


@pytest.mark.slow
@each_design
def test_two_stages_of_two_ranks(model_of, family):
    model = model_of(family)
    answers = generate_in_group(model.folder, 2, 2, PROMPTS, 25, [Sampling()] * 3)
    assert all(map(model.is_greedy, PROMPTS, answers))


@pytest.mark.parametrize(
    ("family", "name"),
    [("deepseek-v3", "fp8-blocks"), ("kimi-k2.5", "gptq"), ("gemma-4-26b", "awq")],
)
def test_a_quantized_copy_matches_its_weights_unpacked(model_of, tmp_path, family, name):
    model = model_of(family)
    tensors = published.with_experts_unstacked(model.tensors)
    source = copy_with(model.folder, tmp_path / "source", tensors)
    folder, twin = quantize(
        source,
        tmp_path,
        FORMATS[name],
        lambda module: ".layers." in module and module.endswith(("_proj", "_with_mqa")),
    )
    if family == "kimi-k2.5":
        config = json.loads((folder / "config.json").read_text())
        config["text_config"]["quantization_config"] = config.pop("quantization_config")
        (folder / "config.json").write_text(json.dumps(config))
    got, expected = (engine_of(each).logits(PROMPTS[1:2], 4)[1][0] for each in (folder, twin))
    assert relative_error(got, expected) < 1e-4


@each_design
def test_dummy_weights_spread_tokens_over_the_experts(model_of, family, monkeypatch):
    chosen, route = [], experts.route
    monkeypatch.setattr(experts, "route", lambda *args: chosen.append(route(*args)) or chosen[-1])
    engine = LocalEngine(model_of(family).folder, load_format="dummy")
    [logits] = engine.logits([models.random_tokens(200)], 1)[1]
    counts = chosen[0][0].flatten().bincount(minlength=8).float()
    assert logits.isfinite().all() and counts.min() > counts.mean() / 3


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek-v3", {"architectures": ["DeepseekV32ForCausalLM"]}, r"V3\.2.*indexer"),
        ("deepseek-v3", {"architectures": ["DeepseekV4ForCausalLM"]}, "V4.*indexer"),
        ("deepseek-v3", {"architectures": ["GlmMoeDsaForCausalLM"]}, "GLM-5.*indexer"),
        ("deepseek-v3", {"architectures": ["Qwen4ExpForConditionalGeneration"]}, "indexer"),
        ("deepseek-v3", {"architectures": ["NemotronHForCausalLM"]}, "Mamba-2"),
        ("deepseek-v3", {"index_topk": 2048}, "index_topk.*indexer"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func is softmax"),
        ("deepseek-v3", {"n_group": 3}, "n_group is 3"),
        ("kimi-k2.5", {"topk_method": "greedy"}, "topk_method is greedy"),
        ("glm-4.7-flash", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gpt-oss", {"num_key_value_heads": 0}, "num_key_value_heads is 0, not a positive"),
        ("gpt-oss", {"num_key_value_heads": 7}, "7, which doesn't divide"),
        ("gpt-oss", {"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        ("glm-4.7-flash", {"dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk"),
        ("gemma-4-26b", {"hidden_size_per_layer_input": 256}, "E2B and E4B"),
        ("gemma-4-12b", {"num_kv_shared_layers": 1}, "E2B and E4B"),
        ("gemma-4-text", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma-4-text", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit is 5.0"),
        ("gpt-oss", {"layer_types": ["chunked_attention"] * 3}, "layer_types"),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(StartupError, match=message):
        spec_of(tmp_path, published.config_of(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3.5", {"architectures": ["Qwen3_5ForCausalLM"]}),
        ("gemma-4-text", {"architectures": ["Gemma4ForConditionalGeneration"]}),
        ("gpt-oss", {"architectures": ["LlamaForCausalLM"], "model_type": "granite"}),
    ],
)
def test_an_architecture_that_is_not_of_the_model_type_is_refused(tmp_path, family, changes):
    with pytest.raises(StartupError, match=r"is supported with .* but this one's is"):
        spec_of(tmp_path, published.CONFIGS[family] | changes)


def test_one_rope_for_both_of_gemmas_kinds_of_layer_is_refused(model_of):
    overrides = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    with pytest.raises(StartupError, match="a RoPE for each type of layer"):
        read_model_spec(Settings(model=str(model_of("gemma-4-26b").folder), hf_overrides=overrides))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("glm-4.7-flash", "float16"), ("gemma-4-26b", "float32"), ("gpt-oss", "float32")],
)
def test_volta_gets_a_dtype_that_does_not_overflow(tmp_path, family, dtype):
    volta = replace(describe_device("cpu"), kind="cuda", capability=(7, 0))
    assert choose_dtype("auto", spec_of(tmp_path, published.config_of(family)), [volta]) == dtype


@pytest.mark.parametrize(
    ("shape", "gib"), [("gemma-4-26b-a4b", 47), ("glm-4.7-flash", 56), ("gpt-oss-120b", 62)]
)
def test_one_h100_holds_the_whole_context_with_the_default_flags(tmp_path, shape, gib):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    [rank] = plan_for(Settings(model=str(tmp_path)), "h100")
    assert rank.weight_bytes / 2**30 == pytest.approx(gib, rel=0.03)
    assert estimate_capacity([rank]).context == SHAPES[shape]["max_position_embeddings"]


_LATENT_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 256}
REAL_HEADS = {
    "deepseek-v3": _LATENT_SIZES
    | {"num_attention_heads": 16, "num_key_value_heads": 16}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128},
    "glm-4.7-flash": _LATENT_SIZES
    | {"num_attention_heads": 20, "num_key_value_heads": 20}
    | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "gemma-4-26b": {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2}
    | {"num_attention_heads": 16, "num_key_value_heads": 8},
    "gpt-oss": {"head_dim": 64, "num_attention_heads": 64, "num_key_value_heads": 8},
}


@needs_gpu
@pytest.mark.parametrize("family", REAL_HEADS)
def test_real_head_sizes_match_through_cuda_graphs(tmp_path, family):
    """Rounding now and then changes a token's choice of experts, so the median is what counts."""
    model = published.Published(tmp_path, family, hidden_size=256, **REAL_HEADS[family])
    engine = engine_of(model.folder, device="cuda", enable_prefix_caching=False)
    assert len(engine.runner.graphs) > 0
    for prompts in (PROMPTS, PROMPTS[1:2]):
        found = errors(model, engine, 45, prompts)
        print(f"{family}: relative error {found.median():.4f}, at worst {found.max():.4f}")
        assert found.median() < 5e-2 and found.mean() < 0.1
