"""Qwen3.5 from its published layout: shards, quantized copies, types, and the GPU."""

import functools

import pytest

from contracts.errors import StartupError
from contracts.requests import Sampling
from tests.modeling.test_published_families import PROMPTS, engine_of, errors, spec_of
from tests.modeling.test_quantization import FORMATS
from tests.support import published
from tests.support.hardware import needs_gpu, relative_error
from tests.support.local_group import generate_in_group
from tests.support.logs import logged
from tests.support.quantized import as_compressed_tensors, copy_with, quantize

GATES = ("in_proj_a", "in_proj_b", "shared_expert_gate", "mlp.gate")
PROJECTIONS = ("_proj", "in_proj_qkv", "in_proj_z")


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: published.Published(tmp_path_factory.mktemp(name), name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tp_size", "stages"),
    [
        ("qwen3.5-moe", 2, 2),
        # Four key heads on three ranks, and then three on four, so that two ranks share one.
        ("qwen3.5", 3, 1),
        ("qwen3.5-odd-sizes", 4, 1),
    ],
)
def test_ranks_and_stages(model_of, family, tp_size, stages):
    model = model_of(family)
    answers = generate_in_group(model.folder, tp_size, stages, PROMPTS, 8, [Sampling()] * 3)
    assert all(map(model.is_greedy, PROMPTS, answers))


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        ({"dtype": "half"}, 1e-4, 2e-2),
        ({"kv_cache_dtype": "fp8", "block_size": 8}, 1e-3, 0.1),
        ({"quantization": "fp8"}, 1e-3, 0.3),
    ],
    ids=["float16", "FP8 KV", "FP8 weights"],
)
def test_narrower_types_stay_close(model_of, settings, least, most):
    model = model_of("qwen3.5")
    assert least < errors(model, engine_of(model.folder, **settings), 4).median() < most


def leaving(*endings):
    return [f"model.language_model.layers.{n}.linear_attn.{x}" for n in range(4) for x in endings]


@pytest.mark.parametrize(
    ("config", "quantized"),
    [
        # Qwen's own FP8 checkpoints leave the gates alone, and its GPTQ ones all but the experts.
        (
            FORMATS["fp8-blocks"] | {"modules_to_not_convert": leaving("conv1d", *GATES[:2])},
            lambda module: module.endswith(PROJECTIONS),
        ),
        (
            FORMATS["gptq"] | {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}},
            lambda module: ".experts." in module,
        ),
        (FORMATS["awq"], lambda module: module.endswith((*PROJECTIONS, *GATES[:2]))),
        (FORMATS["gptq"], lambda module: module.endswith(PROJECTIONS)),
    ],
    ids=["block FP8", "GPTQ, experts only", "AWQ, gates too", "compressed-tensors"],
)
def test_a_quantized_copy_matches_its_weights_unpacked(model_of, tmp_path, config, quantized):
    model = model_of("qwen3.5-moe")
    tensors = published.with_experts_unstacked(model.tensors)
    source = copy_with(model.folder, tmp_path / "source", tensors)
    pair = quantize(source, tmp_path, config, lambda m: "language_model" in m and quantized(m))
    if config is FORMATS["gptq"]:
        pair = as_compressed_tensors(*pair)
    with logged() as warnings:
        got, expected = (engine_of(each).logits(PROMPTS[1:2], 3)[1][0] for each in pair)
    assert relative_error(got, expected) < 1e-4
    assert not [line for line in warnings if "checkpoint" in str(line)]


def test_dummy_weights_keep_the_states_finite_in_float16(model_of):
    engine = engine_of(model_of("qwen3.5-moe").folder, load_format="dummy", dtype="half")
    [logits] = engine.logits([[7] * 200], 2)[1]
    assert logits.isfinite().all() and logits.std() > 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is sigmoid"),
        ({"layer_types": ["linear_attention"] * 4}, "at least one full_attention"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types must have"),
        ({"linear_num_key_heads": 3}, "multiple of linear_num_key_heads"),
        ({"linear_num_key_heads": 0}, "linear_num_key_heads"),
        ({"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim"),
        ({"mlp_only_layers": [1]}, r"mlp_only_layers is \[1\]"),
        ({"dual_chunk_attention_config": {"chunk_size": 9}}, "dual_chunk"),
    ],
)
def test_what_is_not_built_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message):
        spec_of(tmp_path, published.config_of("qwen3.5-moe", **changes))


REAL_HEADS = {
    "hidden_size": 256,
    "head_dim": 256,
    "num_attention_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@needs_gpu
@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"), [("qwen3.5", "half", 1e-2), ("qwen3.5-moe", "bfloat16", 8e-2)]
)
def test_real_head_sizes_match_through_cuda_graphs(tmp_path, family, dtype, tolerance):
    """Rounding now and then changes a token's choice of experts, so the median is what counts."""
    model = published.Published(tmp_path, family, **REAL_HEADS)
    engine = engine_of(model.folder, device="cuda", dtype=dtype, blocks=2048)
    assert engine.runner.graphs.rows_for("mixed", 30) and engine.runner.graphs.rows_for("decode", 3)
    for prompts in (PROMPTS, [PROMPTS[2] + PROMPTS[1]]):
        found = errors(model, engine, 80, prompts)
        print(f"{family}: relative error {found.median():.4f}, at worst {found.max():.4f}")
        assert found.median() < tolerance and found.mean() < 2 * tolerance
    # A next turn resumes from a snapshot of the state.
    prompt = PROMPTS[1] + PROMPTS[2]
    [answer] = engine.generate([prompt], 80)
    engine.computed.clear()
    assert errors(model, engine, 8, [[*prompt, *answer, 5, 6]]).median() < tolerance
    assert sum(engine.computed) < 80
