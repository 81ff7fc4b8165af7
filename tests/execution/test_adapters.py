"""Adapters and the base in one batch, against peft."""

from array import array

import pytest
import torch

from contracts.requests import Submission
from tests.support.adapters import adapt, is_pefts_answer, local_adapter, peft_logits, write_adapter
from tests.support.drafters import fixed
from tests.support.local_engine import LocalEngine
from tests.support.local_group import local_group
from tests.support.models import random_tokens, write_model
from tests.support.published import Published
from tests.support.quantized import quantize
from tests.support.vision import Seeing, picture

LORA = {"enable_lora": True, "max_loras": 2, "max_num_batched_tokens": 48}
PROMPT = random_tokens(40)
ATTENTION = r"model(\.language_model)?\.layers\.\d+\.\w+_attn\.\w*proj\w*"
ACT_ORDER = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """Two adapters that differ in all that they can, then None for the base."""
    root = tmp_path_factory.mktemp("adapters")
    patterns = {
        "rank_pattern": {r"1\.self_attn\.v_proj": 16, "v_proj": 3},
        "alpha_pattern": {"model.layers.2.mlp.up_proj": 5, "(q|down)_proj": 3},
    }
    options = {"target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"], "use_rslora": True}
    second = write_adapter(tiny, root / "second", 1, torch.bfloat16, **options, **patterns)
    return [write_adapter(tiny, root / "first"), second, None]


def adapters_of(folders, settings):
    return [folder and local_adapter(folder, settings) for folder in folders]


def assert_matches_peft(engine, model, folders):
    adapters = adapters_of(folders, engine.settings)
    answers, logits = engine.logits([PROMPT] * len(folders), 6, adapters)
    for folder, answer, own in zip(folders, answers, logits, strict=True):
        torch.testing.assert_close(
            own, peft_logits(model, folder, PROMPT, answer), atol=5e-4, rtol=0
        )
    assert all((own[0] - logits[-1][0]).abs().max() > 0.01 for own in logits[:-1])


def cached_tokens(engine, adapter):
    engine.submit(0, PROMPT, 1, adapter=adapter)
    [progress] = engine.progress()
    return progress.prompt_report.cached_tokens


def test_two_adapters_and_the_base_share_steps_and_match_peft_from_the_cache_too(tiny, folders):
    engine, widest = LocalEngine(tiny, **LORA), []
    launch = engine.runner.launch
    engine.runner.launch = lambda plan: widest.append(plan.decodes) or launch(plan)
    assert_matches_peft(engine, tiny, folders)
    assert max(widest) == 3
    assert [cached_tokens(engine, a) for a in adapters_of(folders, engine.settings)] == [32] * 3
    assert_matches_peft(engine, tiny, folders)


def test_more_adapters_than_slots_take_turns_and_runs_keep_them(tiny, folders):
    engine = LocalEngine(tiny, **LORA | {"max_loras": 1, "num_scheduler_steps": 4})
    answers = engine.generate([PROMPT] * 6, 9, adapters=adapters_of(folders, engine.settings) * 2)
    for folder, answer in zip(folders * 2, answers, strict=True):
        assert is_pefts_answer(tiny, folder, PROMPT, answer)


def test_drafts_of_the_base_model_are_verified_with_each_requests_adapter(tiny, folders):
    engine = LocalEngine(tiny, speculative_config=fixed(3, model=str(tiny)), **LORA)
    answers = engine.generate([PROMPT] * 3, 12, adapters=adapters_of(folders, engine.settings))
    for folder, answer in zip(folders, answers, strict=True):
        assert len(answer) == 12 and is_pefts_answer(tiny, folder, PROMPT, answer)
    counts = engine.planner.drafting.counts
    assert 0 < sum(counts.accepted_by_position) < counts.drafted


def test_the_cache_knows_an_adapter_by_its_contents_alone(tiny, tmp_path):
    engine, hits = LocalEngine(tiny, **LORA), []
    for name, options in [("a", {}), ("b", {}), ("a", {"seed": 1}), ("a", {"lora_alpha": 4})]:
        folder = write_adapter(tiny, tmp_path / name, **options)
        hits.append(cached_tokens(engine, local_adapter(folder, engine.settings)))
    assert [*hits, cached_tokens(engine, None)] == [0, 32, 0, 0, 0]


def test_a_damaged_slot_is_found_and_mended_and_is_no_part_of_the_weights(tiny, folders):
    engine = LocalEngine(tiny, **LORA)
    empty = engine.store.load_weights()
    assert_matches_peft(engine, tiny, folders)
    assert engine.store.adapters.verify()
    engine.store.weights.tensors["adapter_slots"][1, :5000] += 1
    assert engine.store.load_weights() == empty
    assert not engine.store.adapters.verify()
    assert_matches_peft(engine, tiny, folders)


@pytest.mark.parametrize("variant", ["gemma3", "glm", "qwen3.5"])
def test_projections_that_are_fused_or_gated_otherwise(variant, tmp_path):
    model = write_model(tmp_path / "model", variant)
    folders = [write_adapter(model, tmp_path / "adapter"), None]
    assert_matches_peft(LocalEngine(model, **LORA), model, folders)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("deepseek-v3", ATTENTION),
        ("gemma-4-26b", ATTENTION),
        ("qwen3.5-moe", r".*shared_expert\.\w+_proj"),
    ],
    ids=["latent", "values from keys", "shared expert"],
)
def test_latent_attention_shared_experts_and_a_wrapped_text_model(family, targets, tmp_path):
    model = Published(tmp_path / "model", family)
    engine = LocalEngine(model.folder, **LORA)
    base = model.logits(PROMPT, [0])
    folder = adapt(model.reference, tmp_path / "adapter", target_modules=targets)
    answers, logits = engine.logits([PROMPT] * 2, 4, adapters_of([folder, None], engine.settings))
    torch.testing.assert_close(logits[0], model.logits(PROMPT, answers[0]), atol=5e-4, rtol=0)
    torch.testing.assert_close(logits[1][:1], base, atol=5e-4, rtol=0)


def test_an_adapter_reads_images_too(tmp_path):
    model, asked = Seeing(tmp_path / "model", "qwen3.5"), ("What is {} this?", [picture()])
    engine = LocalEngine(model.folder, **LORA)
    folder = adapt(model.reference, tmp_path / "adapter", target_modules=ATTENTION)
    prompt, images = model.request(engine.runner.setup.model.tower, *asked)
    engine.submit(0, prompt, 6, images=images, adapter=local_adapter(folder, engine.settings))
    assert [progress.token for progress in engine.progress()] == model.expected(*asked, 6)[1]


@pytest.mark.slow
def test_a_quantized_base_in_act_order_over_tensor_and_pipeline_ranks(tiny, folders, tmp_path):
    model, twin = quantize(tiny, tmp_path, ACT_ORDER)
    answers = [[] for _ in folders]
    with local_group(model, 2, 2, **LORA) as group:
        for number, adapter in enumerate(adapters_of(folders, group.settings)):
            group.planner.queues.add(Submission(number, array("i", PROMPT), 48, adapter=adapter))
        for progress in group.progress():
            answers[progress.id].append(progress.token)
    for folder, answer in zip(folders, answers, strict=True):
        assert len(answer) == 8
        assert is_pefts_answer(twin, folder, PROMPT, answer)
